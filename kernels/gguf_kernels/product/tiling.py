"""The launch settings that are compiled into a kernel, and the register layouts that follow from them."""

from dataclasses import dataclass
from typing import Any

import triton
from triton.experimental.gluon import language as gl

SWIZZLED_FOR_WGMMA = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@triton.constexpr_function
def doublings(start: int, stop: int) -> list[int]:
    return [1 << power for power in range(start.bit_length() - 1, stop.bit_length() - 1)]


@dataclass(frozen=True, repr=False)
class Tiling:
    """One program's tile of the output, and the loop that sums it up."""

    loop: str
    """"warp" (`mma`, from sm_80 on), "warpgroup" (Hopper's `wgmma`), "tma" (the same, for tokens that are
    neighbours in memory), "portable", or "matvec" for that kernel."""
    rows: int
    tokens: int
    warps: int
    registers: int | None = None
    """A limit for each thread, where the compiler's own choice leaves room for too few programs."""
    stages: int = 3
    """Steps of activations in shared memory."""
    overlap: bool = False
    """Whether the kernel may start, and prefetch, while the one before it still runs."""
    prefetch: int = 0
    """How many of a tile's first steps are asked into L2 at once."""
    streams: bool = False
    """Whether each step asks for one more, which pays only where a program is alone on its multiprocessor."""

    def __repr__(self) -> str:
        return "_".join(str(value) for value in vars(self).values())

    @property
    def is_portable(self) -> bool:
        return self.loop == "portable"

    @property
    def is_warpgroup(self) -> bool:
        return self.loop in ("warpgroup", "tma")

    @property
    def uses_tma(self) -> bool:
        return self.loop == "tma"

    @property
    def parts_at_once(self) -> int:
        """How many parts of a tile a program has registers for."""
        return max(1, min(8, 64 * 32 * self.warps // (self.rows * self.tokens)))

    @property
    def total_layout(self) -> Any:
        if self.is_warpgroup:
            return gl.NVMMADistributedLayout([3, 0], [self.warps, 1], [16, self.tokens, 16])
        return gl.NVMMADistributedLayout([2, 0], [self.warps, 1], [16, 8])

    @property
    def ring_layout(self) -> Any:
        """For `mma` a token takes two lines, so that the swizzle also keeps its four groups in different banks."""
        return SWIZZLED_FOR_WGMMA if self.is_warpgroup else gl.SwizzledSharedLayout(8, 1, 4, [1, 0])

    @property
    def group_layout(self) -> Any:
        """[rows, 4]: a thread has one group of each row that it holds in the operand."""
        return gl.DistributedLinearLayout(
            reg_bases=[[row, 0] for row in (8, *doublings(16 * self.warps, self.rows))],
            lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
            warp_bases=[[row, 0] for row in doublings(16, 16 * self.warps)],
            block_bases=[],
            shape=[self.rows, 4],
        )

    @property
    def activation_layout(self) -> Any:
        """[2 * tokens, 64] in column order, for `mma`: a thread has one group of each token that it holds."""
        return gl.DistributedLinearLayout(
            reg_bases=[[0, column] for column in doublings(1, 32)]
            + [[2 * token, 0] for token in doublings(8, self.tokens)],
            lane_bases=[[0, 32], [1, 0], [2, 0], [4, 0], [8, 0]],
            warp_bases=[[0, 0] for _ in doublings(1, self.warps)],
            block_bases=[],
            shape=[2 * self.tokens, 64],
        )
