"""The ring of shared-memory slots through which activations reach the tensor cores, a step to a slot.

Hopper's copy engine (TMA) fills it where it can. Otherwise every thread copies a share.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from gguf_kernels.formats.codes import Words
from gguf_kernels.indices import laid_out
from gguf_kernels.product.work import output_rows
from gguf_kernels.tiles import input_column


@gluon.jit
def create(inputs: Words, READER: gl.constexpr, TILING: gl.constexpr) -> Words:
    """The slots, and what `fill` needs to know of the activations."""
    STAGES: gl.constexpr = TILING.stages
    LAYOUT: gl.constexpr = TILING.ring_layout
    LINES: gl.constexpr = 1 if TILING.is_warpgroup else 2
    X, x_stride, origin, tokens, outputs_per_input, _, _ = inputs
    HALF: gl.constexpr = gl.bfloat16 if READER.halves.bf16 else gl.float16
    slots = gl.allocate_shared_memory(HALF, [STAGES, LINES * TILING.tokens, 128 // LINES], LAYOUT)
    if TILING.uses_tma:
        filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for stage in gl.static_range(STAGES):
            mbarrier.init(filled.index(stage), count=1)
        fence_async_shared()
        source = X, origin, filled
    else:
        COPY: gl.constexpr = gl.BlockedLayout([1, 8], [2 * LINES, 16 // LINES], [gl.num_warps(), 1], [1, 0])
        line, column = laid_out(LINES * TILING.tokens, 128 // LINES, COPY)
        target = output_rows(origin, line // LINES, tokens)
        source = X + (target // outputs_per_input).to(gl.int64) * x_stride, target >= 0, line % LINES * 64 + column
    return slots, source


@gluon.jit
def fill(
    slots: gl.shared_memory_descriptor,
    slot: gl.tensor,
    source: Words,
    step: gl.tensor,
    stop_step: gl.tensor,
    groups: gl.tensor,
    READER: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """Start copying a step's activations. Tokens and columns that do not exist become zeros."""
    if TILING.uses_tma:
        X, origin, filled = source
        mbarrier.expect(filled.index(slot), TILING.tokens * 256, pred=step < stop_step)
        tma.async_copy_global_to_shared(
            X, [origin, 128 * step], filled.index(slot), slots.index(slot), pred=step < stop_step
        )
    else:
        starts, live, column = source
        column += 128 * step
        mask = live & (step < stop_step)
        if READER.ragged and not TILING.is_warpgroup:
            mask &= column < 32 * groups
        async_copy.async_copy_global_to_shared(slots.index(slot), starts + input_column(column, HEADS), mask)
        async_copy.commit_group()


@gluon.jit
def wait(source: Words, slot: gl.tensor, lap: gl.tensor, TILING: gl.constexpr) -> None:
    """Until the oldest slot is full. `lap` is the parity of the times that the ring has gone round."""
    if TILING.uses_tma:
        mbarrier.wait(source[2].index(slot), lap)
    else:
        async_copy.wait_group(TILING.stages - 2)
        tl.debug_barrier()


@gluon.jit
def close(slots: gl.shared_memory_descriptor, source: Words, TILING: gl.constexpr) -> None:
    if not TILING.uses_tma:
        async_copy.wait_group(0)
    tl.debug_barrier()
    if TILING.uses_tma:
        STAGES: gl.constexpr = TILING.stages
        for stage in gl.static_range(STAGES):
            mbarrier.invalidate(source[2].index(stage))
    slots._keep_alive()
