"""Dense rows from a packed weight: all of them, a range, or an embedding's choice."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon

from gguf_kernels.device import card_of, codebook, runs_triton
from gguf_kernels.indices import for_storing, group_indices, indices_of
from gguf_kernels.layout import Layout, Slab
from gguf_kernels.ops import aligned_copy, define_op, require_same_device
from gguf_kernels.primitives import Halves
from gguf_kernels.tiles import SLAB_ARGUMENTS, Reader, exact_weights, heads_of, input_column, load_step, slab_arguments
from gguf_kernels.weight import PackedWeight

PROGRAM_ROWS = 64


@triton.jit
def _wanted_rows(Ids: tl.tensor, index: tl.tensor, count: int, first: int, rows: int) -> tl.tensor:
    """The slab's row for each row of the output, or -1."""
    wanted = first + (index if Ids is None else tl.load(Ids + index, mask=index < count, other=0))
    return tl.where((index < count) & (wanted >= 0) & (wanted < rows), wanted, -1).to(tl.int32)


def gguf_dequantize(
    W: tl.tensor,
    Table: tl.tensor,
    Ids: tl.tensor,
    Out: tl.tensor,
    width: int,
    count: int,
    first: int,
    rows: int,
    first_line: tl.tensor,
    tile_lines: int,
    groups: int,
    block_shift: int,
    block_phase: int,
    READER: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Row i of `Out` becomes the slab's row `first + i`, or `first + Ids[i]`, if the slab has that row."""
    GLUON: tl.constexpr = READER.halves.ptx
    steps = tl.cdiv(groups, 4)
    step, origin = tl.program_id(0) % steps, tl.program_id(0) // steps * ROWS
    index, group = group_indices(ROWS, GLUON)
    row = tl.maximum(_wanted_rows(Ids, origin + index, count, first, rows), 0)
    tile = W.to(tl.pointer_type(tl.uint32)) + (first_line + (row // 64).to(tl.int64) * tile_lines) * 32
    words = load_step(tile, row, group, step, (groups, block_shift, block_phase), READER)
    values = for_storing(exact_weights(words, row, Table, READER).to(Out.dtype.element_ty), GLUON, WARP_ROWS=8)
    index, column = indices_of(values, GLUON)
    index, column = origin + index, 128 * step + column
    held = (_wanted_rows(Ids, index, count, first, rows) >= 0) & (column < width)
    tl.store(Out + index.to(tl.int64) * width + input_column(column, HEADS), values, mask=held)


KERNELS = {
    uses_gluon: jit(gguf_dequantize, do_not_specialize=[*SLAB_ARGUMENTS, "count", "first", "rows"])
    for uses_gluon, jit in ((False, triton.jit), (True, gluon.jit))
}


def _launch(
    weight: PackedWeight, slab: Slab, out: torch.Tensor, first: int, ids: torch.Tensor | None = None, expert: int = 0
) -> None:
    device, count = out.device, out.shape[0]
    reader = Reader.of(slab, Halves(bf16=False, ptx=card_of(device).ptx))
    first_line, *geometry = slab_arguments(slab)
    KERNELS[reader.halves.ptx][(-(-count // PROGRAM_ROWS) * slab.steps,)](
        *(weight.data, codebook(slab.format, device), ids, out, weight.layout.width, count, first, slab.rows),
        *(first_line + expert * slab.expert_words // 32, *geometry),
        *(reader, heads_of(weight.layout), PROGRAM_ROWS),
    )


def unpack_rows(weight: PackedWeight, first_row: int, out: torch.Tensor, expert: int = 0) -> None:
    """Fill `out` with the weight's rows from `first_row` on."""
    for slab in weight.layout.slabs:
        start, stop = max(first_row, slab.first_row), min(first_row + out.shape[0], slab.first_row + slab.rows)
        if start < stop:
            _launch(weight, slab, out[start - first_row : stop - first_row], start - slab.first_row, expert=expert)


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The dense weight: [rows, columns], or [experts, rows, columns]."""
    layout, device = weight.layout, weight.data.device
    if not dtype.is_floating_point:
        raise TypeError(f"Weights dequantize to a floating-point type, not to {dtype}")
    if not runs_triton(device):
        return weight.dense().to(dtype, copy=True).squeeze(0)
    out = torch.empty(layout.experts, layout.rows, layout.width, dtype=dtype, device=device)
    with torch.cuda.device_of(out):
        for expert in range(layout.experts):
            unpack_rows(weight, 0, out[expert], expert)
    return out.squeeze(0)


def _embedding_shape(ids: torch.Tensor, data: torch.Tensor, layout: str, dtype: torch.dtype) -> torch.Tensor:
    return ids.new_empty(*ids.shape, Layout.named(layout).width, dtype=dtype)


@define_op(fake=_embedding_shape)
def gguf_embedding(ids: torch.Tensor, data: torch.Tensor, layout: str, dtype: torch.dtype) -> torch.Tensor:
    weight = PackedWeight(data, Layout.named(layout))
    require_same_device(data, ids=ids)
    if ids.dtype not in (torch.int32, torch.int64) or weight.layout.experts > 1:
        raise TypeError(f"An embedding takes int32 or int64 ids and one matrix, got {ids.dtype} and {layout}")
    if not runs_triton(data.device):
        held = (ids >= 0) & (ids < weight.layout.rows)
        return torch.where(held[..., None], weight.dense()[0][ids * held].to(dtype), 0)
    out = _embedding_shape(ids, data, layout, dtype).zero_()
    if ids.numel():
        flat_ids = aligned_copy(ids.flatten(), torch.int64)
        with torch.cuda.device_of(data):
            for slab in weight.layout.slabs:
                _launch(weight, slab, out.view(len(flat_ids), -1), -slab.first_row, flat_ids)
    return out


def embedding(ids: torch.Tensor, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The weight's rows at `ids`, of any shape. An id outside the table gives zeros."""
    return torch.ops.gguf_kernels.gguf_embedding(ids, weight.data, weight.layout.key, dtype)
