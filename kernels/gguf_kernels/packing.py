"""Writing a file's rows into a packed weight: as tiles for the GPU's kernels, or dequantized for a CPU."""

import gguf
import torch
import torch.nn.functional as functional

from gguf_kernels.formats import GROUP, Format
from gguf_kernels.formats.bits import place
from gguf_kernels.layout import STEP_GROUPS, TILE_ROWS, Layout, Slab


def _blocks_of(raw: torch.Tensor, entry: Format, run: range) -> tuple[torch.Tensor, int]:
    """The bytes of the blocks that `run` touches, and how many columns of the first lie before it."""
    first, last = run.start // entry.block_size, -(-run.stop // entry.block_size)
    return raw[..., first * entry.block_bytes : last * entry.block_bytes], run.start % entry.block_size


def dense_rows(raw: torch.Tensor, entry: Format, layout: Layout) -> torch.Tensor:
    """The held columns of these rows in float32, in the order of the input's columns."""
    runs = []
    for run in layout.columns:
        blocks, skip = _blocks_of(raw, entry, run)
        blocks = blocks.cpu().contiguous().view(-1, blocks.shape[-1] if entry.is_float else entry.block_bytes)
        if entry.dequantize_blocks:
            values = entry.dequantize_blocks(blocks)
        else:
            values = torch.tensor(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType(entry.type)), device="cpu")
        runs.append(values.view(*raw.shape[:-1], -1)[..., skip : skip + len(run)])
    held = torch.cat(runs, -1)
    return held[..., layout.input_columns().argsort()] if layout.interleave else held


def _fields(raw: torch.Tensor, slab: Slab, columns: tuple[range, ...], device: torch.device) -> list[torch.Tensor]:
    """Every plane as [experts, rows, groups, words], then the block fields as [experts, rows, blocks, 1], if any."""
    entry, runs = slab.format, []
    if entry.is_float:
        held = torch.cat([_blocks_of(raw, entry, run)[0].to(device) for run in columns], -1)
        group_bytes = GROUP * entry.block_bytes
        planes, _ = entry.split(functional.pad(held, (0, -held.shape[-1] % group_bytes)).view(-1, group_bytes))
        return [plane.reshape(*raw.shape[:2], slab.groups, -1) for plane in planes]
    for run in columns:
        blocks, skip = _blocks_of(raw, entry, run)
        planes, block = entry.split(blocks.to(device).reshape(-1, entry.block_bytes))
        if block is not None:
            planes.append(block[:, None].expand(-1, entry.block_groups))
        shape = (*raw.shape[:2], blocks.shape[-1] // entry.block_bytes * entry.block_groups, -1)
        runs.append([plane.reshape(shape)[:, :, skip // GROUP : (skip + len(run)) // GROUP] for plane in planes])
    fields = [torch.cat(parts, 2) for parts in zip(*runs, strict=True)]
    if len(fields) > len(entry.planes):
        first_groups = (torch.arange(slab.blocks, device=device) << slab.block_shift) - slab.block_phase
        fields[-1] = fields[-1][:, :, first_groups.clamp(min=0)]
    return fields


def _tiled(field: torch.Tensor, bits: int, skip: int) -> torch.Tensor:
    """[experts, rows, ...] as [experts, tiles, words of rows, ...], with `skip` empty rows in front."""
    tiles = functional.pad(field, (0, 0, 0, 0, skip, -(skip + field.shape[1]) % TILE_ROWS)).unflatten(
        1, (-1, TILE_ROWS)
    )
    if bits >= 32:
        return tiles
    return place((tiles & (1 << bits) - 1).unflatten(2, (-1, 32 // bits)).movedim(3, -1), range(0, 32, bits))


def _tile_words(fields: list[torch.Tensor], slab: Slab, skip: int) -> torch.Tensor:
    """[experts, tiles, words], in the order that `layout` describes."""
    planes = [_tiled(field, bits, skip) for field, bits in zip(fields, slab.format.planes, strict=False)]
    whole = slab.groups // STEP_GROUPS * STEP_GROUPS
    steps = [plane[:, :, :, :whole].unflatten(3, (whole // STEP_GROUPS, STEP_GROUPS)) for plane in planes]
    parts = [torch.cat([step.transpose(2, 3).flatten(3) for step in steps], 3)]
    parts += [plane[:, :, :, whole:] for plane in planes]
    if slab.format.block_bits:
        parts.append(_tiled(fields[-1], slab.format.block_bits, skip).transpose(2, 3))
    return torch.cat([part.flatten(2) for part in parts], 2)


def write_tiles(
    words: torch.Tensor, raw: torch.Tensor, slab: Slab, columns: tuple[range, ...], row: int, scales: torch.Tensor
) -> None:
    """Pack `raw` [experts, rows, bytes] into `words` [experts, tiles, words], from the slab's row `row` on."""
    fields = _fields(raw, slab, columns, words.device)
    if slab.format.scaled_by_tensor:
        fields.append(scales.to(words.device).view(torch.int32).view(-1, 1, 1, 1).expand(-1, raw.shape[1], 1, 1))
    first, skip = divmod(row, TILE_ROWS)
    new = _tile_words(fields, slab, skip)
    target = words[:, first : first + new.shape[1], : new.shape[2]]
    if skip or raw.shape[1] % TILE_ROWS:  # other rows share the first or the last tile
        new |= target & ~_tile_words([torch.full_like(field[:1], -1) for field in fields], slab, skip)
    target.copy_(new)
