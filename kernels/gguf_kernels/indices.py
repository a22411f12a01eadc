"""Row and column numbers for a matrix, in kernels that are compiled both as Gluon and as plain Triton.

Gluon is told which thread holds what, and serves NVIDIA cards. Plain Triton decides for itself, and runs anywhere.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def laid_out(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@triton.jit
def indices_of(matrix: tl.tensor, GLUON: tl.constexpr) -> tl.tuple:
    if GLUON:
        LAYOUT: tl.constexpr = matrix.type.layout
        indices = laid_out(matrix.shape[0], matrix.shape[1], LAYOUT)
    else:
        indices = tl.arange(0, matrix.shape[0])[:, None], tl.arange(0, matrix.shape[1])[None, :]
    return indices


@triton.jit
def group_indices(ROWS: tl.constexpr, GLUON: tl.constexpr) -> tl.tuple:
    """Rows and the four groups of a step, a thread to a group."""
    if GLUON:
        indices = laid_out(ROWS, 4, gl.BlockedLayout([1, 1], [8, 4], [gl.num_warps(), 1], [1, 0]))
    else:
        indices = tl.arange(0, ROWS)[:, None], tl.arange(0, 4)[None, :]
    return indices


@triton.jit
def for_storing(matrix: tl.tensor, GLUON: tl.constexpr, WARP_ROWS: tl.constexpr = 4) -> tl.tensor:
    """Give each thread eight neighbouring columns, so that a warp stores whole cache lines."""
    if GLUON:
        matrix = gl.convert_layout(matrix, gl.BlockedLayout([WARP_ROWS // 4, 8], [4, 8], [gl.num_warps(), 1], [1, 0]))
    return matrix
