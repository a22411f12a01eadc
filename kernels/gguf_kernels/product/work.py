"""What one program does next: which weights, which tokens, and which steps.

The work is a line of steps, output tile after output tile, which is cut evenly among the programs:

    tiles     |  0  |  1  |  2  |
    programs  | 0 | 1  | 2  | 3 |
"""

import triton
import triton.language as tl

from gguf_kernels.formats.codes import Words
from gguf_kernels.primitives import prefetch
from gguf_kernels.tiles import words_before


@triton.jit
def first_unit(program: tl.tensor, units: tl.tensor) -> tl.tensor:
    programs = tl.num_programs(0)
    return program * (units // programs) + tl.minimum(program, units % programs)


@triton.jit
def owner(unit: tl.tensor, units: tl.tensor) -> tl.tensor:
    """The program whose share has `unit`."""
    share, longer = units // tl.num_programs(0), units % tl.num_programs(0)
    return tl.maximum(unit // (share + 1), (unit - longer) // tl.maximum(share, 1))


@triton.jit
def locate(
    tile: tl.tensor, row_tiles: tl.tensor, token_tiles: tl.tensor, Routes: tl.tensor, TOKENS: tl.constexpr
) -> Words:
    """An output tile's expert, its tile of rows, and where its tokens begin: at a number, or at a list of them."""
    if Routes is None:
        place = tl.cast(0, tl.int32), tile // token_tiles, tile % token_tiles * TOKENS
    else:
        route = Routes + 1 + tile // row_tiles * (TOKENS + 1)
        place = tl.load(route), tile % row_tiles, route + 1
    return place


@triton.jit
def output_rows(origin: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The row of the output for each `token` of a tile, or -1."""
    if origin.dtype.is_ptr():
        rows = tl.load(origin + token)
    else:
        rows = tl.where(origin + token < tokens, origin + token, -1)
    return rows


@triton.jit
def tile_start(weights: Words, part: tl.tensor) -> tl.tensor:
    """Where the program's tile of 64 rows number `part` begins. Tiles past the last repeat it."""
    first, tile_words, tiles_left = weights
    return first + tl.minimum(part, tiles_left - 1) * tile_words


@triton.jit
def prefetch_steps(
    weights: Words, step: tl.tensor, count: tl.tensor, columns: Words, FORMAT: tl.constexpr, ROWS: tl.constexpr
) -> None:
    STEP_WORDS: tl.constexpr = 4 * words_before(FORMAT)
    for part in tl.static_range(ROWS // 64):
        prefetch(tile_start(weights, part) + step * STEP_WORDS, tl.minimum(count, columns[0] // 4 - step) * STEP_WORDS * 4)


@triton.jit
def prefetch_blocks(
    weights: Words, step: tl.tensor, stop: tl.tensor, columns: Words, FORMAT: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """The block fields of the steps from `step` to `stop`."""
    if FORMAT.block_bits > 0:
        groups, shift, phase = columns
        first, last = 4 * step + phase >> shift, tl.minimum(4 * stop, groups) - 1 + phase >> shift
        for part in tl.static_range(ROWS // 64):
            start = tile_start(weights, part) + groups * words_before(FORMAT) + first * 2 * FORMAT.block_bits
            prefetch(start, (last - first + 1) * 8 * FORMAT.block_bits)
