"""The one matmul kernel, for dense layers and for routed experts.

It computes the transposed product, since only the left operand of a tensor-core instruction can come from the
registers in which weights are decoded. Programs that share an output tile store float32 partial sums. The last to
arrive adds them up, always in the same order.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_wait

from gguf_kernels.formats.codes import Words
from gguf_kernels.indices import for_storing, indices_of
from gguf_kernels.product import portable, tensor_cores
from gguf_kernels.product.work import divide, locate, output_rows, owner
from gguf_kernels.tiles import SLAB_ARGUMENTS

NOTHING, ACTIVATIONS, ROUTES = (tl.constexpr(level) for level in range(3))
"""What a launch may not read until the kernel before it has finished. Each level includes the one before."""


@triton.jit
def _meet(
    total: tl.tensor,
    scratch: Words,
    first: tl.tensor,
    last: tl.tensor,
    opens_tile: tl.tensor,
    origin: tl.tensor,
    tokens: tl.tensor,
    TILING: tl.constexpr,
) -> Words:
    """Hand in this program's part of a tile that programs `first` to `last` share. Whether it came last, and the sum.

    A program has two slots. The tile is in the second of program `first`, and in the first of the others.
    """
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    SIZE: tl.constexpr = ROWS * TOKENS
    AT_ONCE: tl.constexpr = 4 if 512 * TILING.warps >= SIZE else 2 if 1024 * TILING.warps >= SIZE else 1
    Partials, Arrivals = scratch
    program = tl.program_id(0)
    # In this order a thread's values, of two rows and two tokens, make one vector.
    part = total.reshape(ROWS // 16, 2, 8, TOKENS // 2, 2).permute(3, 0, 2, 1, 4).reshape(TOKENS // 2, 2 * ROWS)
    pair, place = indices_of(part, not TILING.is_portable)
    # A thread's pairs are four apart. Added last, that part is a constant, and takes no register for each address.
    slots = Partials + ((2 * program + opens_tile) * SIZE + pair % 4 * (2 * ROWS) + place) + pair // 4 * (8 * ROWS)
    live = output_rows(origin + pair % 4 * 2, pair // 4 * 8, tokens) >= 0
    tl.store(slots, part, mask=live)
    tl.debug_barrier()
    came_last = tl.atomic_add(Arrivals + first, 1, sem="acq_rel") == last - first
    if came_last:
        tl.store(Arrivals + first, 0)
        slots -= (2 * program + opens_tile) * SIZE
        part = tl.load(slots + (2 * first + 1) * SIZE, mask=live, other=0.0, cache_modifier=".cg")
        for batch in range(first + 1, last + 1, AT_ONCE):
            for offset in tl.static_range(AT_ONCE):
                other = batch + offset
                part += tl.load(slots + 2 * other * SIZE, mask=live & (other <= last), other=0.0, cache_modifier=".cg")
    return came_last, part.reshape(TOKENS // 2, ROWS // 16, 8, 2, 2).permute(1, 3, 2, 0, 4).reshape(ROWS, TOKENS)


@triton.jit
def _write(
    total: tl.tensor, output: Words, bias: tl.tensor, origin: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr
) -> None:
    Y, y_stride, rows_left = output
    if bias is not None:
        row, _ = indices_of(total, not TILING.is_portable)
        total += tl.load(bias + row, mask=row < rows_left)
    values = for_storing(total.to(Y.dtype.element_ty).permute(1, 0), not TILING.is_portable)
    token, row = indices_of(values, not TILING.is_portable)
    APART: tl.constexpr = 4 * TILING.warps
    target = output_rows(origin + token % APART, token // APART * APART, tokens)
    tl.store(Y + target.to(tl.int64) * y_stride + row, values, mask=(target >= 0) & (row < rows_left))


def gguf_matmul(
    Partials: tl.tensor,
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
    beside it. Every launch waits at its end, so that whatever comes next finds the whole layer done."""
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
    share, longer = divide(row_tiles * token_tiles * tl.where(shares_tiles != 0, steps, 1), tl.num_programs(0))
    unit = (program * share + tl.minimum(program, longer)) * grain
    end = unit + (share + (program < longer)) * grain

    while unit < end:
        tile, first_step = divide(unit, steps)
        stop_step = tl.minimum(steps, first_step + end - unit)
        unit += stop_step - first_step
        expert, row_tile, origin = locate(tile, row_tiles, token_tiles, Routes, TOKENS)
        held = row_tile * (ROWS // 64)
        line = first_line + (expert * held_tiles + held).to(tl.int64) * tile_lines
        weights = W.to(tl.pointer_type(tl.uint32)) + line * 32, tile_lines * 32, held_tiles - held
        inputs = X, x_stride, origin, tokens, outputs_per_input, waits_for >= ACTIVATIONS
        if TILING.is_portable:
            total = portable.accumulate(inputs, weights, columns, Table, first_step, stop_step, READER, HEADS, TILING)
        else:
            total = tensor_cores.accumulate(
                inputs, weights, columns, Table, first_step, stop_step, READER, HEADS, TILING
            )

        column = first_row + row_tile * ROWS
        output = Y + column, y_stride, rows - row_tile * ROWS
        bias = None if Bias is None else Bias + expert * y_stride + column
        if stop_step - first_step == steps:
            _write(total, output, bias, origin, tokens, TILING)
        else:
            first, last = owner(tile * steps, share, longer), owner(tile * steps + steps - 1, share, longer)
            came_last, whole = _meet(total, (Partials, Arrivals), first, last, first_step == 0, origin, tokens, TILING)
            if came_last:
                _write(whole, output, bias, origin, tokens, TILING)
    if TILING.overlap:
        gdc_wait()


KERNELS = {
    uses_gluon: jit(gguf_matmul, do_not_specialize=[*SLAB_ARGUMENTS, "tokens", "shares_tiles", "waits_for"])
    for uses_gluon, jit in ((False, triton.jit), (True, gluon.jit))
}
