"""Adding up what a dense layer's programs leave of the tiles that they share, in a kernel after the matmul."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gguf_kernels.device import card_of
from gguf_kernels.formats.codes import Words
from gguf_kernels.layout import Slab
from gguf_kernels.primitives import await_inputs, discard
from gguf_kernels.product import tuning
from gguf_kernels.product.results import part_slot, sum_parts, write
from gguf_kernels.product.tiling import Tiling
from gguf_kernels.product.work import divide, first_unit, locate, sharers


@triton.jit
def _forget(
    Parts: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    most_others: tl.tensor,
    TOKENS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Once read, parts are of no use. Writing them to memory would slow whichever kernel pushes them out of L2."""
    if SLICE.overlap:
        tl.debug_barrier()
        line = tl.arange(0, SLICE.tokens * SLICE.rows // 32)[None, None, :] * 32
        for batch in range(0, most_others + 1, 4):
            other = batch + tl.arange(0, 4)[:, None, None]
            slot = 2 * (first + other) + (other == 0)
            discard(Parts + slot * (SLICE.rows * TOKENS) + line, (first + other <= last) & (first < last))


@triton.jit(do_not_specialize=["tokens", "steps", "programs", "waits"])
def gguf_sum_parts(
    Parts: tl.tensor,
    Y: tl.tensor,
    Bias: tl.tensor,
    y_stride: int,
    first_row: int,
    rows: int,
    tokens: int,
    steps: int,
    programs: int,
    waits: int,
    TOKENS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """One `SLICE` of a tile of `TOKENS` tokens, unless one of the matmul's `programs` had all of that tile.

    The grid counts the tiles. Where the programs are fewer it counts those, each for the tile in which it stopped.
    As with the matmul, only a layer's first launch `waits` at its start.
    """
    ROWS: tl.constexpr = SLICE.rows
    index, skipped = tl.program_id(0), tl.program_id(1) * SLICE.tokens
    row_tiles, token_tiles = tl.cdiv(rows, ROWS), tl.cdiv(tokens, TOKENS)
    by_tile, units = programs >= row_tiles * token_tiles, row_tiles * token_tiles * steps
    tile = tl.where(by_tile, index, divide(first_unit(index + 1, programs, units), steps)[0])
    first, last = sharers(tile, steps, programs, units)
    _, row_tile, origin = locate(tile, row_tiles, token_tiles, None, TOKENS)
    part = tl.zeros((SLICE.tokens // 2, 2 * ROWS), tl.float32)
    slot = part_slot(Parts + skipped * ROWS, part, origin + skipped, tokens, SLICE)
    if SLICE.overlap:
        if waits != 0:
            gdc_wait()
        gdc_launch_dependents()
    if (first < last) & (by_tile | (first == index)):
        column = first_row + row_tile * ROWS
        output, bias = (Y + column, y_stride, rows - row_tile * ROWS), None if Bias is None else Bias + column
        write(sum_parts(slot, first, last, ROWS * TOKENS, SLICE), output, bias, origin + skipped, tokens, SLICE)
        _forget(Parts + skipped * ROWS, first, last, last - first, TOKENS, SLICE)
    if SLICE.overlap:
        gdc_wait()


@triton.jit
def read_tiles(
    Parts: tl.tensor,
    Y: tl.tensor,
    row_tile: tl.tensor,
    origin: tl.tensor,
    cut: Words,
    TOKENS: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """Wait for the matmul, and return a `SLICE` of each `row_tile` from token `origin`: [tokens, tiles, rows]."""
    ROWS: tl.constexpr = SLICE.rows
    PAIRS: tl.constexpr = SLICE.tokens // 2
    rows, tokens, steps, programs = cut
    row_tile, token_tiles = row_tile[None, :, None], tl.cdiv(tokens, TOKENS)
    first, last = sharers(
        row_tile * token_tiles + origin // TOKENS, steps, programs, rows // ROWS * token_tiles * steps
    )
    token, pair = origin + tl.arange(0, 2 * PAIRS)[:, None, None], origin + 2 * tl.arange(0, PAIRS)[:, None, None]
    at = Parts + (2 * first * TOKENS + pair % TOKENS) * ROWS + tl.arange(0, 2 * ROWS)[None, None, :]
    live, most_others = (pair < tokens) & (first < last), tl.max(last - first)
    await_inputs(SLICE.overlap)
    written = Y + token * rows + row_tile * ROWS + tl.arange(0, ROWS)[None, None, :]
    whole = tl.load(written, mask=(token < tokens) & (first == last), other=0.0)
    part = tl.load(at + ROWS * TOKENS, mask=live, other=0.0, cache_modifier=".cg")
    for batch in range(1, most_others + 1, 2):
        for offset in tl.static_range(2):
            held = live & (first + batch + offset <= last)
            part += tl.load(at + 2 * (batch + offset) * ROWS * TOKENS, mask=held, other=0.0, cache_modifier=".cg")
    _forget(Parts + origin % TOKENS * ROWS, first, last, most_others, TOKENS, SLICE)
    return whole + part.reshape(PAIRS, part.shape[1] * ROWS // 16, 8, 2, 2).permute(0, 4, 1, 3, 2).reshape(whole.shape)


class SharedTiles(NamedTuple):
    """What one slab's programs leave."""

    slots: torch.Tensor
    slab: Slab
    tiling: Tiling
    tiles: int
    programs: int

    @property
    def slice(self) -> Tiling:
        return tuning.summing_slice(self.tiling)

    @property
    def options(self) -> dict[str, Any]:
        """For a kernel that sums. Without a limit ptxas keeps to 32 registers, and loads the parts two at a time."""
        return card_of(self.slots.device).early_start | ({} if self.tiling.is_portable else {"maxnreg": 128})


def sum_into(out: torch.Tensor, shared: Sequence[SharedTiles], bias: torch.Tensor | None) -> None:
    for each in shared:
        slots, slab, tiling, tiles, programs = each
        gguf_sum_parts[(min(tiles, programs), tiling.tokens // each.slice.tokens)](
            *(slots, out, bias, out.shape[1], slab.first_row, slab.rows, len(out), slab.steps, programs),
            *(int(each is shared[0]), tiling.tokens, each.slice),
            **each.options,
        )
