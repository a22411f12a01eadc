"""Launching the fused matmul for every slab of a weight, into one output."""

from typing import Any

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gguf_kernels.device import CONCURRENT_LAUNCHES, Card, arrival_counters, card_of, codebook
from gguf_kernels.primitives import Halves
from gguf_kernels.product import tuning
from gguf_kernels.product.kernel import ACTIVATIONS, KERNELS, NOTHING, ROUTES
from gguf_kernels.product.tiling import Tiling
from gguf_kernels.tiles import Reader, heads_of, slab_arguments
from gguf_kernels.weight import PackedWeight

OTHER_REGISTER_LIMITS = (255, 232)
"""For a kernel that spills: all there are, or else few enough that ptxas recomputes values instead of keeping them."""
_FITTED: dict[tuple[Any, ...], tuple[dict[str, Any], int]] = {}


def _fit(card: Card, tiling: Tiling, arguments: tuple[Any, ...]) -> tuple[dict[str, Any], int]:
    """Compile the kernel. Returns its launch options, and how many of its programs fill the card."""
    options: dict[str, Any] = {"num_warps": tiling.warps, **card.early_start}
    if tiling.is_portable:
        return options | {"num_stages": 1}, 2 * card.multiprocessors
    # Where ptxas spills to stay within a limit, ours or its own, differs from one card and release to the next.
    for limit in (tiling.registers, *OTHER_REGISTER_LIMITS):
        options["maxnreg"] = limit
        compiled = KERNELS[True].warmup(torch.float32, 0, *arguments, grid=(1,), **options)
        compiled._init_handles()  # which finds out `n_regs` and `n_spills`
        if not compiled.n_spills:
            break
    return options, tuning.resident_programs(card, tiling.warps, compiled.n_regs, compiled.metadata.shared)


def multiply(
    x: torch.Tensor,
    weight: PackedWeight,
    out: torch.Tensor,
    tile: int,
    token_tiles: int,
    bias: torch.Tensor | None = None,
    routes: torch.Tensor | None = None,
    fresh_routes: bool = False,
) -> None:
    """`out = x @ weight.T + bias`, from `prepared` activations, in `token_tiles` tiles of `tile` tokens.

    With `routes`, each row of `x` feeds as many neighbouring rows of `out` as it has experts. They are
    `fresh_routes` if the kernel before may still be writing them.
    """
    device, layout, routed = x.device, weight.layout, routes is not None
    card, counters = card_of(device), arrival_counters(device)
    halves, partials = Halves(bf16=x.dtype == torch.bfloat16, ptx=card.ptx), []
    for index, slab in enumerate(layout.slabs):
        tiling, turn = tuning.tiling(card, layout, slab, tile, routed), index % CONCURRENT_LAUNCHES
        waits_for = NOTHING if turn else ROUTES if fresh_routes else ACTIVATIONS
        source = TensorDescriptor.from_tensor(x, [tile, 128], tiling.ring_layout) if tiling.uses_tma else x
        arguments = (
            *(source, weight.data, out, bias, codebook(slab.format, device), counters[turn], routes),
            *(x.stride(0), layout.rows, slab.first_row, slab.rows, len(out), len(out) // len(x), waits_for.value),
            *slab_arguments(slab),
            *(Reader.of(slab, halves), heads_of(None if tiling.is_warpgroup else layout), tiling),
        )
        variant = card, layout.key, index, tile, halves, bias is None, routed, len(out) // len(x)
        if variant not in _FITTED:
            _FITTED[variant] = _fit(card, tiling, arguments)
        options, room = _FITTED[variant]
        # Slabs run side by side. With large tiles, sharing the card beats cutting each slab finely enough to fill it.
        room = room if tile < 64 else max(1, room * slab.rows // layout.rows)
        programs, shares_tiles = tuning.split(
            -(-slab.rows // tiling.rows) * token_tiles, slab.steps, tile, room, routed
        )
        # The list keeps one slab's scratch from being handed to the next.
        partials.append(x.new_empty(2 * (programs if shares_tiles else 1) * tiling.rows * tile, dtype=torch.float32))
        KERNELS[not tiling.is_portable][(programs,)](partials[-1], int(shares_tiles), *arguments, **options)
