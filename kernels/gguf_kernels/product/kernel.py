"""The one matmul kernel, for dense layers and for routed experts.

It computes the transposed product, since only the left operand of a tensor-core instruction can come from the
registers in which weights are decoded.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gguf_kernels.product import portable, results, tensor_cores
from gguf_kernels.product.work import divide, first_unit, locate, sharers
from gguf_kernels.tiles import SLAB_ARGUMENTS

NOTHING, INPUTS, ROUTES = (tl.constexpr(level) for level in range(3))
"""What a launch may not read until the kernel before it has finished. Each level includes the one before."""


def gguf_matmul(
    Parts: tl.tensor,
    shares_tiles: int,
    X: tl.tensor,
    W: tl.tensor,
    Y: tl.tensor,
    Bias: tl.tensor,
    Table: tl.tensor,
    Arrivals: tl.tensor,
    Routes: tl.tensor,
    x_stride: int,
    y_stride: int,
    first_row: int,
    rows: int,
    tokens: int,
    outputs_per_input: int,
    waits_for: int,
    has_successor: int,
    first_line: tl.tensor,
    tile_lines: int,
    groups: int,
    block_shift: int,
    block_phase: int,
    READER: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """A layer's later slab waits for nothing: it starts only once the first has seen the input complete, and runs
    beside it. Every launch waits at its end, so that whatever comes next finds the whole layer done.

    Only a slab that `has_successor` lets the next kernel start at once. Any other kernel would crowd onto the few
    multiprocessors that have room, and then run slowly.
    """
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    program, columns = tl.program_id(0), (groups, block_shift, block_phase)
    steps, row_tiles, held_tiles = tl.cdiv(groups, 4), tl.cdiv(rows, ROWS), tl.cdiv(rows, 64)
    if Routes is None:
        token_tiles = tl.cdiv(tokens, TOKENS)
    else:
        if TILING.overlap and waits_for >= ROUTES:
            gdc_wait()
        token_tiles = tl.load(Routes)
    grain = tl.where(shares_tiles != 0, 1, steps)
    units = row_tiles * token_tiles * tl.where(shares_tiles != 0, steps, 1)
    programs = tl.maximum(tl.minimum(tl.num_programs(0), units), 1)  # none between two that share a tile may be idle
    unit, end = first_unit(program, programs, units) * grain, first_unit(program + 1, programs, units) * grain

    while unit < end:
        tile, first_step = divide(unit, steps)
        stop_step = tl.minimum(steps, first_step + end - unit)
        unit += stop_step - first_step
        expert, row_tile, origin = locate(tile, row_tiles, token_tiles, Routes, TOKENS)
        held = row_tile * (ROWS // 64)
        line = first_line + (expert * held_tiles + held).to(tl.int64) * tile_lines
        weights = W.to(tl.pointer_type(tl.uint32)) + line * 32, tile_lines * 32, held_tiles - held
        inputs = X, x_stride, origin, tokens, outputs_per_input, waits_for >= INPUTS, has_successor != 0
        if TILING.is_portable:
            total = portable.accumulate(inputs, weights, columns, Table, first_step, stop_step, READER, HEADS, TILING)
        else:
            total = tensor_cores.accumulate(
                inputs, weights, columns, Table, first_step, stop_step, READER, HEADS, TILING
            )
        if TILING.overlap and unit == end:
            gdc_launch_dependents()

        column = first_row + row_tile * ROWS
        output = Y + column, y_stride, rows - row_tile * ROWS
        bias = None if Bias is None else Bias + expert * y_stride + column
        if stop_step - first_step == steps:
            results.write(total, output, bias, origin, tokens, TILING)
        else:
            slot = results.store_part(total, Parts, first_step == 0, origin, tokens, TILING)
            if Routes is not None:
                first, last = sharers(tile, steps, programs, units)
                if results.arrives_last(Arrivals, first, last):
                    whole = results.sum_parts(slot, first, last, ROWS * TOKENS, TILING)
                    results.write(whole, output, bias, origin, tokens, TILING)
    if TILING.overlap:
        gdc_wait()


_VARYING = [*SLAB_ARGUMENTS, "tokens", "shares_tiles", "waits_for", "has_successor"]
KERNELS = {
    uses_gluon: jit(gguf_matmul, do_not_specialize=_VARYING)
    for uses_gluon, jit in ((False, triton.jit), (True, gluon.jit))
}
