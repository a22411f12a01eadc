"""The kernel for up to four tokens, in Gluon. It leaves no partial sums, and so saves the launch that adds them up.

A program has few rows and all their columns, at which its warps take turns. Activations come straight from L1.

A step's two halves share each tensor-core instruction. They lie in the upper and the lower eight rows of the left
operand, and in the even and the odd columns of the right one. Of the four products, two are wanted.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gguf_kernels.indices import indices_of, laid_out
from gguf_kernels.primitives import from_pair
from gguf_kernels.product.tiling import doublings
from gguf_kernels.tiles import SLAB_ARGUMENTS, input_column, load_step, operand_weights


@triton.constexpr_function
def _by_group(rows: int, warps: int, words: int) -> Any:
    """[warps * rows, 4 * words]: a thread has the `words` of one group, in every eighth of its warp's rows."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, word] for word in doublings(1, words)] + [[row, 0] for row in doublings(8, rows)],
        lane_bases=[[0, words], [0, 2 * words], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in doublings(rows, rows * warps)],
        block_bases=[],
        shape=[warps * rows, 4 * words],
    )


@gluon.jit
def _load_pairs(
    X: gl.tensor, x_stride: gl.tensor, tokens: gl.tensor, step: gl.tensor, groups: gl.tensor, HEADS: gl.constexpr
) -> gl.tensor:
    """The activations of one step for each warp, from `step` on. Tokens and columns that do not exist become zeros."""
    WARPS: gl.constexpr = gl.num_warps()
    line, word = laid_out(8 * WARPS, 32, _by_group(8, WARPS, 8))
    token, half, group = line % 8 // 2, line % 2, 4 * (step + line // 8) + word // 8
    start = (X + (token * x_stride + input_column(32 * group, HEADS) + 16 * half)).to(gl.pointer_type(gl.uint32))
    return gl.load(start + word % 8, mask=(token < tokens) & (group < groups), other=0)


@gluon.jit
def _add_products(
    total: gl.tensor, low: gl.tensor, high: gl.tensor, pairs: gl.tensor, HALVES: gl.constexpr
) -> gl.tensor:
    WARPS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1] // 2
    TOTAL: gl.constexpr = total.type.layout
    left = gl.join(low, high).reshape(WARPS * ROWS // 8, 8, 64, 2).permute(0, 3, 1, 2).reshape(WARPS, 2 * ROWS, 64)
    right = from_pair(pairs, HALVES).reshape(WARPS, 8, 4, 8, 2).permute(0, 3, 2, 4, 1).reshape(WARPS, 64, 8)
    left = gl.convert_layout(left, gl.DotOperandLayout(0, TOTAL, 2), assert_trivial=True)
    return ampere.mma_v2(left, gl.convert_layout(right, gl.DotOperandLayout(1, TOTAL, 2), assert_trivial=True), total)


@gluon.jit
def _wanted_sums(total: gl.tensor) -> gl.tensor:
    """[rows, tokens], over both halves and all warps."""
    WARPS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1] // 2
    upper, lower = total.reshape(WARPS, ROWS // 8, 2, 8, 4, 2).permute(0, 1, 3, 4, 5, 2).split()
    return gl.sum((upper.split()[0] + lower.split()[1]).reshape(WARPS, ROWS, 4), 0)


@gluon.jit(do_not_specialize=[*SLAB_ARGUMENTS, "tokens", "waits", "has_successor"])
def gguf_matvec(
    X: gl.tensor,
    W: gl.tensor,
    Y: gl.tensor,
    Bias: gl.tensor,
    Table: gl.tensor,
    x_stride: int,
    y_stride: int,
    first_row: int,
    rows: int,
    tokens: int,
    waits: int,
    has_successor: int,
    first_line: gl.tensor,
    tile_lines: int,
    groups: int,
    block_shift: int,
    block_phase: int,
    READER: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """The grid must cover whole tiles of 64 rows, so that a program keeps its place in each that it comes to.

    Launches overlap as those of `gguf_matmul` do.
    """
    ROWS: gl.constexpr = TILING.rows
    WARPS: gl.constexpr = TILING.warps
    HALVES: gl.constexpr = READER.halves
    first, stride = gl.program_id(0) * ROWS, gl.num_programs(0) * ROWS
    columns, steps = (groups, block_shift, block_phase), gl.cdiv(groups, 4)
    place, group = laid_out(WARPS * ROWS, 4, _by_group(ROWS, WARPS, 1))
    row, turn = first % 64 + place % ROWS, place // ROWS
    tile = W.to(gl.pointer_type(gl.uint32)) + (first_line + (first // 64).to(gl.int64) * tile_lines) * 32
    words = load_step(tile, row, group, gl.minimum(turn, steps - 1), columns, READER, ROWS)
    if TILING.overlap:
        if waits != 0:
            gdc_wait()
        if has_successor != 0:
            gdc_launch_dependents()
    pairs = _load_pairs(X, x_stride, tokens, 0, groups, HEADS)

    for origin in range(first, rows, stride):
        total = gl.zeros((WARPS, 2 * ROWS, 8), gl.float32, gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8]))
        is_last = origin + stride >= rows
        for ahead in range(WARPS, steps + WARPS, WARPS):
            moves_on = (ahead >= steps) & ~is_last
            tile += gl.where(moves_on, (stride // 64).to(gl.int64) * tile_lines * 32, 0)
            step = gl.where(moves_on, 0, ahead)
            next_words = load_step(tile, row, group, gl.minimum(step + turn, steps - 1), columns, READER, ROWS)
            next_pairs = _load_pairs(X, x_stride, tokens, step, groups, HEADS)
            low, high = operand_weights(words, row, Table, READER, 0), operand_weights(words, row, Table, READER, 1)
            total = _add_products(total, low, high, pairs, HALVES)
            words, pairs = next_words, next_pairs
        if TILING.overlap and is_last:
            gdc_launch_dependents()
        sums = _wanted_sums(total)
        target, token = indices_of(sums, True)
        target += origin
        if Bias is not None:
            sums += gl.load(Bias + first_row + target, mask=target < rows)
        held = (token < tokens) & (target < rows)
        gl.store(Y + first_row + token * y_stride + target, sums.to(Y.dtype.element_ty), mask=held)
    if TILING.overlap:
        gdc_wait()
