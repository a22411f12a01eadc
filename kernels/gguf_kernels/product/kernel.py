"""The one matmul kernel, for dense layers and for routed experts.

It computes the transposed product, since only the left operand of a tensor-core instruction can come from the
registers in which weights are decoded. Programs that share an output tile store float32 partial sums. The last to
arrive adds them up, always in the same order.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gguf_kernels.formats.codes import Words
from gguf_kernels.primitives import prefetch
from gguf_kernels.product import portable, tensor_cores
from gguf_kernels.product.work import first_unit, locate, output_rows, owner, prefetch_blocks, prefetch_steps
from gguf_kernels.tiles import SLAB_ARGUMENTS


@triton.jit
def _indices_of(matrix: tl.tensor, TILING: tl.constexpr) -> Words:
    return portable.indices_of(matrix) if TILING.is_portable else tensor_cores.indices_of(matrix)


@triton.jit
def _meet(
    total: tl.tensor, scratch: Words, first: tl.tensor, last: tl.tensor, origin: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr
) -> Words:
    """Hand in this program's part of a tile that programs `first` to `last` share. Whether it came last, and the sum.

    A program has two slots. The tile is in the second of program `first`, and in the first of the others.
    """
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    SIZE: tl.constexpr = ROWS * TOKENS
    AT_ONCE: tl.constexpr = 4 if SIZE <= 512 * TILING.warps else 2 if SIZE <= 1024 * TILING.warps else 1
    Partials, Arrivals = scratch
    program = tl.program_id(0)
    # In this order a thread's values, of two rows and two tokens, make one vector.
    part = total.reshape(ROWS // 16, 2, 8, TOKENS // 2, 2).permute(3, 0, 2, 1, 4).reshape(TOKENS // 2, 2 * ROWS)
    pair, place = _indices_of(part, TILING)
    slots, live = Partials + pair * (2 * ROWS) + place, output_rows(origin, 2 * pair, tokens) >= 0
    tl.store(slots + (2 * program + (program == first)) * SIZE, part, mask=live)
    tl.debug_barrier()
    came_last = tl.atomic_add(Arrivals + first, 1, sem="acq_rel") == last - first
    if came_last:
        tl.store(Arrivals + first, 0)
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
        row, _ = _indices_of(total, TILING)
        total += tl.load(bias + row, mask=row < rows_left)
    values = total.to(Y.dtype.element_ty)
    if not TILING.is_portable:
        values = tensor_cores.along_rows(values, TILING.warps)
    row, token = _indices_of(values, TILING)
    target = output_rows(origin, token, tokens)
    tl.store(Y + target.to(tl.int64) * y_stride + row, values, mask=(target >= 0) & (row < rows_left))


@triton.jit
def _weights_of(slab: Words, expert: tl.tensor, row_tile: tl.tensor, ROWS: tl.constexpr) -> Words:
    start, tile_words, tiles = slab
    first = row_tile * (ROWS // 64)
    return start + (expert * tiles + first).to(tl.int64) * tile_words, tile_words, tiles - first


@triton.jit
def _prefetch_from(
    unit: tl.tensor, end: tl.tensor, grid: Words, Routes: tl.tensor, slab: Words, columns: Words, READER: tl.constexpr, TILING: tl.constexpr
) -> None:
    """Ask for the first steps of the tile that the program enters at `unit`, and for all its block fields."""
    FORMAT: tl.constexpr = READER.format
    steps, row_tiles, token_tiles = grid
    if unit < end:
        expert, row_tile, _ = locate(unit // steps, row_tiles, token_tiles, Routes, TILING.tokens)
        weights, step = _weights_of(slab, expert, row_tile, TILING.rows), unit % steps
        prefetch_steps(weights, step, tl.minimum(end - unit, TILING.prefetch), columns, FORMAT, TILING.rows)
        prefetch_blocks(weights, step, step + end - unit, columns, FORMAT, TILING.rows)


def gguf_matmul(
    X: tl.tensor,
    W: tl.tensor,
    Y: tl.tensor,
    Bias: tl.tensor,
    Table: tl.tensor,
    Partials: tl.tensor,
    Arrivals: tl.tensor,
    Routes: tl.tensor,
    Ahead: tl.tensor,
    ahead_bytes: int,
    x_stride: int,
    y_stride: int,
    first_row: int,
    rows: int,
    tokens: int,
    outputs_per_input: int,
    follows: int,
    first_line: tl.tensor,
    tile_lines: int,
    groups: int,
    block_shift: int,
    block_phase: int,
    READER: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`follows` marks a launch for a layer's later slab. It starts once the first has seen the input complete, so it
    runs beside it, and waits for it only at the end: whatever comes next then finds the whole layer done."""
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    program = tl.program_id(0)
    slab = W.to(tl.pointer_type(tl.uint32)) + first_line.to(tl.int64) * 32, tile_lines * 32, tl.cdiv(rows, 64)
    columns = groups, block_shift, block_phase
    steps, row_tiles = tl.cdiv(groups, 4), tl.cdiv(rows, ROWS)
    if Routes is None:
        token_tiles = tl.cdiv(tokens, TOKENS)
    else:
        if TILING.overlap and follows == 0:
            gdc_wait()
        token_tiles = tl.load(Routes)
    grid, units = (steps, row_tiles, token_tiles), row_tiles * token_tiles * steps
    unit, end = first_unit(program, units), first_unit(program + 1, units)
    if TILING.prefetch > 0:
        _prefetch_from(unit, end, grid, Routes, slab, columns, READER, TILING)
    if TILING.overlap:
        if follows == 0:
            gdc_wait()
        if not TILING.late:
            gdc_launch_dependents()

    while tl.condition(unit < end, disable_licm=True):  # hoisted, the addresses of the stores would spill
        tile, first_step = unit // steps, unit % steps
        stop_step = tl.minimum(steps, first_step + end - unit)
        unit += stop_step - first_step
        if TILING.prefetch > 0:
            _prefetch_from(unit, end, grid, Routes, slab, columns, READER, TILING)
        expert, row_tile, origin = locate(tile, row_tiles, token_tiles, Routes, TOKENS)
        inputs, weights = (X, x_stride, origin, tokens, outputs_per_input), _weights_of(slab, expert, row_tile, ROWS)
        if TILING.is_portable:
            total = portable.accumulate(inputs, weights, columns, Table, first_step, stop_step, READER, HEADS, TILING)
        else:
            total = tensor_cores.accumulate(inputs, weights, columns, Table, first_step, stop_step, READER, HEADS, TILING)
        if unit == end:
            if TILING.late:
                gdc_launch_dependents()
            if Ahead is not None:
                prefetch(Ahead + program * ahead_bytes, ahead_bytes)

        column = first_row + row_tile * ROWS
        output = Y + column, y_stride, rows - row_tile * ROWS
        bias = None if Bias is None else Bias + expert * y_stride + column
        if stop_step - first_step == steps:
            _write(total, output, bias, origin, tokens, TILING)
        else:
            first, last = owner(tile * steps, units), owner(tile * steps + steps - 1, units)
            came_last, whole = _meet(total, (Partials, Arrivals), first, last, origin, tokens, TILING)
            if came_last:
                _write(whole, output, bias, origin, tokens, TILING)
    if TILING.overlap and follows != 0:
        gdc_wait()


_AT_RUN_TIME = [*SLAB_ARGUMENTS, "tokens", "follows", "ahead_bytes"]
portable_matmul = triton.jit(gguf_matmul, do_not_specialize=_AT_RUN_TIME)
tensor_core_matmul = gluon.jit(gguf_matmul, do_not_specialize=_AT_RUN_TIME)
