"""Launching the fused matmul for every slab of a weight, into one output."""

from typing import Any, NamedTuple

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gguf_kernels.device import CONCURRENT_LAUNCHES, Card, arrival_counters, card_of, codebook
from gguf_kernels.layout import Layout, Slab
from gguf_kernels.primitives import Halves
from gguf_kernels.product import tuning
from gguf_kernels.product.kernel import ACTIVATIONS, KERNELS, NOTHING, ROUTES
from gguf_kernels.product.results import gguf_sum_parts
from gguf_kernels.product.tiling import Tiling
from gguf_kernels.tiles import Reader, heads_of, slab_arguments
from gguf_kernels.weight import PackedWeight

OTHER_REGISTER_LIMITS = (168, 255, 232)
"""For a kernel that spills: more, all there are, or few enough that ptxas recomputes values and does not keep them."""


class _Variant(NamedTuple):
    """What stays the same from launch to launch of one slab."""

    tiling: Tiling
    constants: tuple[Any, ...]
    """The kernel's last arguments."""
    fits: dict[int, tuple[dict[str, Any], int]]
    """What `_fit` found, by the outputs to an input."""


_VARIANTS: dict[tuple[Any, ...], list[_Variant]] = {}


def _variant(card: Card, layout: Layout, slab: Slab, tile: int, dtype: torch.dtype, routed: bool) -> _Variant:
    tiling = tuning.tiling(card, layout, slab, tile, routed)
    reader = Reader.of(slab, Halves(bf16=dtype == torch.bfloat16, ptx=card.ptx))
    return _Variant(
        tiling, (*slab_arguments(slab), reader, heads_of(None if tiling.is_warpgroup else layout), tiling), {}
    )


def _fit(card: Card, tiling: Tiling, arguments: tuple[Any, ...]) -> tuple[dict[str, Any], int]:
    """Compile the kernel. Returns its launch options, and how many of its programs fill the card."""
    options: dict[str, Any] = {"num_warps": tiling.warps, **card.early_start}
    if tiling.is_portable:
        return options | {"num_stages": 1}, 2 * card.multiprocessors
    # Where ptxas spills to stay within a limit, ours or its own, differs from one card and release to the next.
    others = OTHER_REGISTER_LIMITS[(tiling.registers or 255) >= OTHER_REGISTER_LIMITS[0] :]
    for limit in (tiling.registers, *others):
        options["maxnreg"] = limit
        compiled = KERNELS[True].warmup(torch.float32, 0, *arguments, grid=(1,), **options)
        compiled._init_handles()  # which finds out `n_regs` and `n_spills`
        if not compiled.n_spills:
            break
    return options, tuning.resident_programs(card, tiling.warps, compiled.n_regs, compiled.metadata.shared)


class _Parts(NamedTuple):
    """What a slab's programs leave of the tiles that they share."""

    slots: torch.Tensor
    slab: Slab
    tiling: Tiling
    tiles: int
    programs: int

    def sum_into(self, out: torch.Tensor, bias: torch.Tensor | None, is_first: bool, is_last: bool) -> None:
        slots, slab, tiling, tiles, programs = self
        piece = tuning.summing_slice(tiling)
        # Without a limit ptxas keeps to 32 registers, and loads the parts two at a time.
        options = {} if tiling.is_portable else {"maxnreg": 128}
        gguf_sum_parts[(min(tiles, programs), tiling.tokens // piece.tokens)](
            *(slots, out, bias, out.shape[1], slab.first_row, slab.rows, len(out), slab.steps),
            *(
                min(programs, tiles * slab.steps),
                int(is_first),
                int(is_last and tiling.tokens <= tuning.EAGER_TILE),
                tiling.tokens,
                piece,
            ),
            **options,
            **card_of(out.device).early_start,
        )


def compile_sums(weight: PackedWeight, out: torch.Tensor, bias: torch.Tensor | None) -> None:
    """Whether tiles are shared depends on the number of tokens, so a warm-up's own matmul may not come to it."""
    for slab in weight.layout.slabs:
        tiling = tuning.tiling(card_of(out.device), weight.layout, slab, len(out), routed=False)
        _Parts(out.new_empty(1, dtype=torch.float32), slab, tiling, tiles=1, programs=1).sum_into(out, bias, True, True)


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
    card, tokens, outputs_per_input = card_of(device), out.shape[0], out.shape[0] // x.shape[0]
    key = card, layout.key, tile, x.dtype, bias is None, routed
    if key not in _VARIANTS:
        _VARIANTS[key] = [_variant(card, layout, slab, tile, x.dtype, routed) for slab in layout.slabs]
    shared = []  # which also keeps one slab's scratch from being handed to the next
    for index, (slab, (tiling, constants, fits)) in enumerate(zip(layout.slabs, _VARIANTS[key], strict=True)):
        turn, has_successor = index % CONCURRENT_LAUNCHES, index + 1 < len(layout.slabs)
        waits_for = NOTHING if turn else ROUTES if fresh_routes else ACTIVATIONS
        source = TensorDescriptor.from_tensor(x, [tile, 128], tiling.ring_layout) if tiling.uses_tma else x
        arguments = (
            *(source, weight.data, out, bias, codebook(slab.format, device)),
            *(arrival_counters(device)[turn] if routed else None, routes, x.stride(0), layout.rows, slab.first_row),
            *(slab.rows, tokens, outputs_per_input, waits_for.value, int(has_successor), *constants),
        )
        if outputs_per_input not in fits:
            fits[outputs_per_input] = _fit(card, tiling, arguments)
        options, room = fits[outputs_per_input]
        # Slabs run side by side. With large tiles, sharing the card beats cutting each slab finely enough to fill it.
        room = room if tile < 64 else max(1, room * slab.rows // layout.rows)
        tiles = -(-slab.rows // tiling.rows) * token_tiles
        programs, shares_tiles = tuning.split(tiles, slab.steps, tile, room, routed)
        slots = x.new_empty(2 * programs * tiling.rows * tile if shares_tiles else 1, dtype=torch.float32)
        KERNELS[not tiling.is_portable][(programs,)](slots, int(shares_tiles), *arguments, **options)
        if shares_tiles:
            shared.append(_Parts(slots, slab, tiling, tiles, programs))
    if not routed:
        for index, parts in enumerate(shared):
            parts.sum_into(out, bias, index == 0, index + 1 == len(shared))
