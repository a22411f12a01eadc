"""Launching the fused matmul for every slab of a weight, into one output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gguf_kernels.device import CONCURRENT_LAUNCHES, arrival_counters, card_of, codebook
from gguf_kernels.primitives import Halves
from gguf_kernels.product.kernel import ACTIVATIONS, KERNELS, NOTHING, ROUTES
from gguf_kernels.product.tiling import Tiling
from gguf_kernels.tiles import Reader, heads_of, slab_arguments
from gguf_kernels.weight import PackedWeight


class Launch(NamedTuple):
    tiling: Tiling
    programs: int
    shares_tiles: bool = True
    """Whether the work may be cut inside a tile, which needs scratch."""

    @property
    def partial_values(self) -> int:
        return 2 * (self.programs if self.shares_tiles else 1) * self.tiling.rows * self.tiling.tokens


def multiply(
    x: torch.Tensor,
    weight: PackedWeight,
    out: torch.Tensor,
    launches: Sequence[Launch],
    bias: torch.Tensor | None = None,
    routes: torch.Tensor | None = None,
    fresh_routes: bool = False,
) -> None:
    """`out = x @ weight.T + bias`, from `prepared` activations, with one of `launches` for each slab.

    With `routes`, each row of `x` feeds as many neighbouring rows of `out` as it has experts. They are
    `fresh_routes` if the kernel before may still be writing them.
    """
    device, layout = x.device, weight.layout
    card, counters = card_of(device), arrival_counters(device)
    # Slabs run side by side, so all their scratch must be alive at once.
    partials = [torch.empty(launch.partial_values, dtype=torch.float32, device=device) for launch in launches]
    for index, (slab, (tiling, programs, shares_tiles)) in enumerate(zip(layout.slabs, launches, strict=True)):
        turn = index % CONCURRENT_LAUNCHES
        waits_for = NOTHING if turn else ROUTES if fresh_routes else ACTIVATIONS
        source = TensorDescriptor.from_tensor(x, [tiling.tokens, 128], tiling.ring_layout) if tiling.uses_tma else x
        reader = Reader.of(slab, Halves(bf16=x.dtype == torch.bfloat16, ptx=card.ptx))
        KERNELS[not tiling.is_portable][(programs,)](
            *(source, weight.data, out, bias, codebook(slab.format, device), partials[index], counters[turn], routes),
            *(x.stride(0), layout.rows, slab.first_row, slab.rows, len(out), len(out) // len(x)),
            *(int(shares_tiles), waits_for.value, *slab_arguments(slab)),
            *(reader, heads_of(None if tiling.is_warpgroup else layout), tiling),
            num_warps=tiling.warps,
            **({"num_stages": 1} if tiling.is_portable else {"maxnreg": tiling.registers}),
            **(card.early_start if tiling.overlap else {}),
        )
