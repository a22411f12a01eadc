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
def divide(number: tl.tensor, divisor: tl.tensor) -> Words:
    """Quotient and remainder. Without signs it takes half the instructions, and a short launch feels each one."""
    quotient = (tl.cast(number, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def first_unit(program: tl.tensor, programs: tl.tensor, units: tl.tensor) -> tl.tensor:
    """`program * units // programs`, within 32 bits. If each tile has as many programs, none crosses a tile's end."""
    share, rest = divide(units, programs)
    program = tl.minimum(program, programs)
    return program * share + divide(program * rest, programs)[0]


@triton.jit
def sharers(tile: tl.tensor, steps: tl.tensor, programs: tl.tensor, units: tl.tensor) -> Words:
    """The first and the last program that have steps of `tile`. `programs * units` must fit 32 bits."""
    return divide((tile * steps + 1) * programs - 1, units)[0], divide((tile + 1) * steps * programs - 1, units)[0]


@triton.jit
def locate(
    tile: tl.tensor, row_tiles: tl.tensor, token_tiles: tl.tensor, Routes: tl.tensor, TOKENS: tl.constexpr
) -> Words:
    """An output tile's expert, its tile of rows, and where its tokens begin: at a number, or at a list of them."""
    if Routes is None:
        row_tile, token_tile = divide(tile, token_tiles)
        place = tl.cast(0, tl.int32), row_tile, token_tile * TOKENS
    else:
        token_tile, row_tile = divide(tile, row_tiles)
        route = Routes + 1 + token_tile * (TOKENS + 1)
        place = tl.load(route), row_tile, route + 1
    return place


@triton.jit
def output_rows(origin: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The row of the output for each `token` of a tile, or -1."""
    return tl.load(origin + token) if origin.dtype.is_ptr() else tl.where(origin + token < tokens, origin + token, -1)


@triton.jit
def tile_start(weights: Words, part: tl.tensor) -> tl.tensor:
    """Where the program's tile of 64 rows number `part` begins. Tiles past the last repeat it."""
    first, tile_words, tiles_left = weights
    return first + tl.minimum(part, tiles_left - 1) * tile_words


@triton.jit
def prefetch_head(
    weights: Words, step: tl.tensor, stop: tl.tensor, columns: Words, READER: tl.constexpr, TILING: tl.constexpr
) -> None:
    """Ask L2 for the first few steps from `step`, and for the block fields of all steps up to `stop`."""
    FORMAT: tl.constexpr = READER.format
    STEP_WORDS: tl.constexpr = 4 * words_before(FORMAT)
    TILES: tl.constexpr = TILING.rows // 64
    groups, shift, phase = columns
    count = tl.minimum(tl.minimum(stop, groups // 4) - step, TILING.prefetch)
    first, last = 4 * step + phase >> shift, tl.minimum(4 * stop, groups) - 1 + phase >> shift
    for part in tl.static_range(TILES):
        start = tile_start(weights, part)
        prefetch(start + step * STEP_WORDS, count * STEP_WORDS * 4)
        if FORMAT.block_bits > 0:
            blocks = start + groups * words_before(FORMAT) + first * 2 * FORMAT.block_bits
            prefetch(blocks, (last - first + 1) * 8 * FORMAT.block_bits)


@triton.jit
def prefetch_step(weights: Words, step: tl.tensor, stop: tl.tensor, READER: tl.constexpr, TILING: tl.constexpr) -> None:
    STEP_WORDS: tl.constexpr = 4 * words_before(READER.format)
    TILES: tl.constexpr = TILING.rows // 64
    for part in tl.static_range(TILES):
        prefetch(tile_start(weights, part) + step * STEP_WORDS, tl.where(step < stop, STEP_WORDS * 4, 0))
