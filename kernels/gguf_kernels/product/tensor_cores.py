"""The inner loop for NVIDIA cards, in Gluon, which lets us say which thread holds what.

Weights go straight from global memory to the registers of the thread that decodes them, one step ahead. Activations
pass through a ring in shared memory. `mma` reads them from there into registers, and so reaches operand order for
free. `wgmma` reads shared memory itself, and needs them to arrive in that order.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gguf_kernels.formats.codes import Words
from gguf_kernels.product.work import output_rows, prefetch_steps, tile_start
from gguf_kernels.tiles import input_column, load_step, operand_weights


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> Words:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def indices_of(matrix: gl.tensor) -> Words:
    LAYOUT: gl.constexpr = matrix.type.layout
    return _indices(matrix.shape[0], matrix.shape[1], LAYOUT)


@gluon.jit
def along_rows(total: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """Give each thread eight neighbouring rows, which are neighbours in the output."""
    return gl.convert_layout(total, gl.BlockedLayout([8, 1], [8, 4], [1, WARPS], [0, 1]))


@gluon.jit
def _fetch(
    slot: gl.shared_memory_descriptor,
    source: Words,
    step: gl.tensor,
    stop_step: gl.tensor,
    groups: gl.tensor,
    RAGGED: gl.constexpr,
    HEADS: gl.constexpr,
) -> None:
    """Start copying a step's activations. Tokens and columns that do not exist become zeros."""
    starts, live, column = source
    column += 128 * step
    mask = live & (step < stop_step)
    if RAGGED:
        mask &= column < 32 * groups
    async_copy.async_copy_global_to_shared(slot, starts + input_column(column, HEADS), mask)
    async_copy.commit_group()


@gluon.jit
def _operand(words: Words, row: gl.tensor, table: gl.tensor, READER: gl.constexpr, HALF: gl.constexpr, TOTAL: gl.constexpr) -> gl.tensor:
    weights = operand_weights(words, row, table, READER, HALF)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, TOTAL, 2), assert_trivial=True)


@gluon.jit
def accumulate(
    inputs: Words,
    weights: Words,
    columns: Words,
    table: gl.tensor,
    first_step: gl.tensor,
    stop_step: gl.tensor,
    READER: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tensor:
    FORMAT: gl.constexpr = READER.format
    ROWS: gl.constexpr = TILING.rows
    TOKENS: gl.constexpr = TILING.tokens
    WARPS: gl.constexpr = TILING.warps
    STAGES: gl.constexpr = TILING.stages
    TOTAL: gl.constexpr = TILING.total_layout
    GROUPS: gl.constexpr = TILING.group_layout
    X, x_stride, origin, tokens, outputs_per_input = inputs

    row, group = _indices(ROWS, 4, GROUPS)
    # Operand rows are dealt to the warps 16 at a time. Give each warp neighbours instead, which share an address.
    row = row // 16 % WARPS * (ROWS // WARPS) + row // (16 * WARPS) * 16 + row % 16
    tile = tile_start(weights, row // 64)
    words = load_step(tile, row, group, first_step, columns, READER)

    if TILING.is_warpgroup:
        token, column = _indices(TOKENS, 128, gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0]))
        ring = gl.allocate_shared_memory(X.dtype.element_ty, [STAGES, TOKENS, 128], gl.NVMMASharedLayout(128, 16, 2))
    else:  # a token takes two lines, so that the swizzle also keeps its four groups in different banks
        line, column = _indices(2 * TOKENS, 64, gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
        token, column = line // 2, line % 2 * 64 + column
        SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
        ring = gl.allocate_shared_memory(X.dtype.element_ty, [STAGES, 2 * TOKENS, 64], SWIZZLED)
    target = output_rows(origin, token, tokens)
    source = X + (target // outputs_per_input).to(gl.int64) * x_stride, target >= 0, column
    RAGGED: gl.constexpr = READER.ragged and not TILING.is_warpgroup
    for stage in gl.static_range(STAGES - 1):
        _fetch(ring.index(stage), source, first_step + stage, stop_step, columns[0], RAGGED, HEADS)

    total = gl.zeros((ROWS, TOKENS), gl.float32, TOTAL)
    if TILING.is_warpgroup:
        total = hopper.warpgroup_mma_init(total)
    slot, free_slot = 0, STAGES - 1
    for step in range(first_step, stop_step):
        next_words = load_step(tile, row, group, gl.minimum(step + 1, stop_step - 1), columns, READER)
        if TILING.prefetch > 0 and TILING.rolling:
            ahead = step + TILING.prefetch
            prefetch_steps(weights, ahead, gl.minimum(stop_step - ahead, 1), columns, FORMAT, ROWS)
        async_copy.wait_group(STAGES - 2)
        tl.debug_barrier()
        if TILING.is_warpgroup:
            for half in gl.static_range(2):
                x = ring.index(slot).slice(64 * half, 64, dim=1).permute((1, 0))
                total = hopper.warpgroup_mma(_operand(words, row, table, READER, half, TOTAL), x, total, is_async=True)
                total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[total]))
            tl.debug_barrier()  # every warp has finished with the step before
            _fetch(ring.index(free_slot), source, step + STAGES - 1, stop_step, columns[0], RAGGED, HEADS)
        else:
            NATURAL: gl.constexpr = TILING.activation_layout
            x = ring.index(slot).load(NATURAL)
            _fetch(ring.index(free_slot), source, step + STAGES - 1, stop_step, columns[0], RAGGED, HEADS)
            halves = x.reshape(TOKENS, 4, 2, 8, 2).permute(3, 1, 4, 0, 2).reshape(64, TOKENS, 2).split()
            for half in gl.static_range(2):
                operand = gl.convert_layout(halves[half], gl.DotOperandLayout(1, TOTAL, 2), assert_trivial=True)
                total = ampere.mma_v2(_operand(words, row, table, READER, half, TOTAL), operand, total)
        words = next_words
        slot, free_slot = gl.where(slot == STAGES - 1, 0, slot + 1), slot
    if TILING.is_warpgroup:
        total = hopper.warpgroup_mma_wait(0, deps=[total])
    async_copy.wait_group(0)
    tl.debug_barrier()
    ring._keep_alive()
    return total.reshape(ROWS // WARPS // 16, WARPS, 16, TOKENS).permute(1, 0, 2, 3).reshape(ROWS, TOKENS)
