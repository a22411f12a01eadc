"""The inner loop for NVIDIA cards, in Gluon, which lets us say which thread holds what.

Weights go straight from global memory to the registers of the thread that decodes them, one step ahead. Activations
pass through a ring in shared memory. `mma` reads them from there into registers, and so reaches operand order for
free. `wgmma` reads shared memory itself, and needs them to arrive in that order.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gguf_kernels.formats.codes import Words
from gguf_kernels.indices import laid_out
from gguf_kernels.product import ring
from gguf_kernels.product.work import prefetch_head, prefetch_step, tile_start
from gguf_kernels.tiles import load_step, operand_weights


@gluon.jit
def _operand(
    words: Words, row: gl.tensor, table: gl.tensor, READER: gl.constexpr, HALF: gl.constexpr, TOTAL: gl.constexpr
) -> gl.tensor:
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
    ROWS: gl.constexpr = TILING.rows
    TOKENS: gl.constexpr = TILING.tokens
    WARPS: gl.constexpr = TILING.warps
    STAGES: gl.constexpr = TILING.stages
    TOTAL: gl.constexpr = TILING.total_layout
    GROUPS: gl.constexpr = TILING.group_layout

    row, group = laid_out(ROWS, 4, GROUPS)
    # Operand rows are dealt to the warps 16 at a time. Give each warp neighbours instead, which share an address.
    row = row // 16 % WARPS * (ROWS // WARPS) + row // (16 * WARPS) * 16 + row % 16
    tile = tile_start(weights, row // 64)
    words = load_step(tile, row, group, first_step, columns, READER)
    if TILING.prefetch > 0:
        prefetch_head(weights, first_step + 1, stop_step, columns, READER, TILING)

    slots, source = ring.create(inputs, READER, TILING)
    if TILING.overlap:  # weights are constant, so only the activations have to wait
        if inputs[5]:
            gdc_wait()
        if inputs[6]:
            gdc_launch_dependents()
    for stage in gl.static_range(STAGES - 1):
        ring.fill(slots, stage, source, first_step + stage, stop_step, columns[0], READER, HEADS, TILING)

    total = gl.zeros((ROWS, TOKENS), gl.float32, TOTAL)
    if TILING.is_warpgroup:
        total = hopper.warpgroup_mma_init(total)
    slot, free_slot, lap = 0, STAGES - 1, 0
    for step in range(first_step, stop_step):
        next_words = load_step(tile, row, group, gl.minimum(step + 1, stop_step - 1), columns, READER)
        if TILING.streams:
            prefetch_step(weights, step + 1 + TILING.prefetch, gl.minimum(stop_step, columns[0] // 4), READER, TILING)
        if TILING.is_warpgroup:
            for half in gl.static_range(2):
                operand = _operand(words, row, table, READER, half, TOTAL)
                if half == 0:
                    ring.wait(source, slot, lap, TILING)
                x = slots.index(slot).slice(64 * half, 64, dim=1).permute((1, 0))
                total = hopper.warpgroup_mma(operand, x, total, is_async=True)
                total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[total]))
            tl.debug_barrier()  # every warp has finished with the step before
        else:
            ring.wait(source, slot, lap, TILING)
            NATURAL: gl.constexpr = TILING.activation_layout
            x = slots.index(slot).load(NATURAL)
            halves = x.reshape(TOKENS, 4, 2, 8, 2).permute(3, 1, 4, 0, 2).reshape(64, TOKENS, 2).split()
            for half in gl.static_range(2):
                operand = gl.convert_layout(halves[half], gl.DotOperandLayout(1, TOTAL, 2), assert_trivial=True)
                total = ampere.mma_v2(_operand(words, row, table, READER, half, TOTAL), operand, total)
        ring.fill(slots, free_slot, source, step + STAGES - 1, stop_step, columns[0], READER, HEADS, TILING)
        words = next_words
        lap ^= (slot == STAGES - 1).to(gl.int32)
        slot, free_slot = gl.where(slot == STAGES - 1, 0, slot + 1), slot
    if TILING.is_warpgroup:
        total = hopper.warpgroup_mma_wait(0, deps=[total])
    ring.close(slots, source, TILING)
    return total.reshape(ROWS // WARPS // 16, WARPS, 16, TOKENS).permute(1, 0, 2, 3).reshape(ROWS, TOKENS)
