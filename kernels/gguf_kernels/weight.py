"""The packed weight: a flat buffer and the layout that explains it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gguf_kernels.device import runs_triton
from gguf_kernels.formats import FORMATS, GROUP
from gguf_kernels.layout import TILE_ROWS, Layout, Segment, Slab
from gguf_kernels.packing import dense_rows, write_tiles

CHUNK_WEIGHTS = 1 << 24
"""How many weights are repacked at a time. Each takes about 12 bytes on the way."""


class PackedWeight(NamedTuple):
    data: torch.Tensor
    layout: Layout

    def dense(self) -> torch.Tensor:
        """What a device without Triton holds: [experts, rows, columns]."""
        return self.data.view(self.layout.dtype).view(self.layout.experts, self.layout.rows, self.layout.width)

    def write(self, raw: torch.Tensor, row: int = 0, expert: int = 0, scale: float | Sequence[float] = 1.0) -> None:
        """Fill rows from `row` on with whole rows of a file: uint8 [rows, bytes] or [experts, rows, bytes].

        The rows must be of one type. `scale` is NVFP4's scale for the tensor, or one for each expert.
        """
        raw = raw[None] if raw.ndim == 2 else raw
        slab = self._slab_for(raw, row, expert)
        scales = torch.tensor(scale, dtype=torch.float32, device="cpu").expand(len(raw))
        if not slab.format.scaled_by_tensor and (scales != 1).any():
            raise ValueError(f"{slab.format} takes no scale for the whole tensor")
        chunk_rows = max(1, CHUNK_WEIGHTS // self.layout.width // TILE_ROWS) * TILE_ROWS
        chunk_experts = max(1, chunk_rows // raw.shape[1])
        for first in range(0, len(raw), chunk_experts):
            experts = slice(first, first + chunk_experts)
            for start in range(0, raw.shape[1], chunk_rows):
                chunk = raw[experts, start : start + chunk_rows]
                self._write_chunk(chunk, slab, row + start, expert + first, scales[experts])

    def _write_chunk(self, raw: torch.Tensor, slab: Slab, row: int, expert: int, scales: torch.Tensor) -> None:
        experts = slice(expert, expert + len(raw))
        if runs_triton(self.data.device):
            words = self.data.view(torch.int32)[slab.start :][: self.layout.experts * slab.expert_words]
            words = words.view(-1, slab.tiles, slab.tile_words)[experts]
            write_tiles(words, raw, slab, self.layout.columns, row - slab.first_row, scales)
        else:
            values = dense_rows(raw, slab.format, self.layout)
            self.dense()[experts, row : row + raw.shape[1]] = values.mul_(scales[:, None, None])

    def _slab_for(self, raw: torch.Tensor, row: int, expert: int) -> Slab:
        if raw.dtype != torch.uint8 or raw.ndim != 3:
            raise TypeError(f"Expected rows of uint8, got {raw.dtype} of shape {tuple(raw.shape)}")
        experts, rows, row_bytes = raw.shape
        if not 0 <= expert <= self.layout.experts - experts:
            raise ValueError(f"Experts {expert} to {expert + experts} do not fit a weight of {self.layout.experts}")
        for slab in self.layout.slabs:
            if slab.first_row <= row and row + rows <= slab.first_row + slab.rows:
                blocks, rest = divmod(row_bytes, slab.format.block_bytes)
                if rest or blocks * slab.format.block_size < max(run.stop for run in self.layout.columns):
                    raise ValueError(f"{row_bytes} bytes are no {slab.format} row with columns {self.layout.columns}")
                return slab
        raise ValueError(f"Rows {row} to {row + rows} do not lie within one type of {self.layout.segments}")


def allocate(layout: Layout, device: torch.device | str) -> torch.Tensor:
    """The zeroed bytes of a weight of this layout."""
    if not runs_triton(torch.device(device)):
        size = layout.experts * layout.rows * layout.width * layout.dtype.itemsize
    elif layout.interleave and layout.interleave.width % GROUP:
        raise ValueError(f"On a GPU, the width of interleaved heads must be a multiple of {GROUP}: {layout.interleave}")
    else:
        size = layout.packed_bytes
    return torch.zeros(size, dtype=torch.uint8, device=device)


def pack(raw: torch.Tensor, type: int, shape: tuple[int, int]) -> PackedWeight:
    """A GGUF tensor's bytes as a weight of (rows, columns), on the device that the bytes are on."""
    rows, columns = shape
    layout = Layout((Segment(int(type), rows),), (range(columns),), torch.float32)
    entry = FORMATS[int(type)]
    if raw.dtype != torch.uint8:
        raise TypeError(f"Expected a tensor's bytes as uint8, got {raw.dtype}")
    if columns % entry.block_size:
        raise ValueError(f"{entry} needs a multiple of {entry.block_size} columns, got {columns}")
    if raw.numel() != (size := rows * columns // entry.block_size * entry.block_bytes):
        raise ValueError(f"A {entry} tensor of {rows} x {columns} has {size} bytes, got {raw.numel()}")
    weight = PackedWeight(allocate(layout, raw.device), layout)
    weight.write(raw.reshape(rows, -1))
    return weight
