"""Launching the fused matmul for every slab of a weight, into one output."""

from functools import cache
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gguf_kernels.device import CONCURRENT_LAUNCHES, Card, arrival_counters, card_of, codebook
from gguf_kernels.layout import TILE_ROWS, Layout, Slab
from gguf_kernels.primitives import Halves
from gguf_kernels.product import tuning
from gguf_kernels.product.kernel import INPUTS, KERNELS, NOTHING, ROUTES
from gguf_kernels.product.matvec import gguf_matvec
from gguf_kernels.product.parts import SharedTiles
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


def _variant(card: Card, layout: Layout, slab: Slab, tile: int, dtype: torch.dtype, routed: bool) -> _Variant:
    tiling = tuning.tiling(card, layout, slab, tile, routed)
    reader = Reader.of(slab, Halves(bf16=dtype == torch.bfloat16, ptx=card.ptx))
    return _Variant(
        tiling, (*slab_arguments(slab), reader, heads_of(None if tiling.is_warpgroup else layout), tiling), {}
    )


@cache
def _variants(
    card: Card, layout: Layout, tile: int, dtype: torch.dtype, unbiased: bool, routed: bool
) -> list[_Variant]:
    """`unbiased` only keeps `fits` apart: a bias may change how many registers a kernel takes."""
    return [_variant(card, layout, slab, tile, dtype, routed) for slab in layout.slabs]


def _fit(kernel: Any, card: Card, tiling: Tiling, arguments: tuple[Any, ...]) -> tuple[dict[str, Any], int]:
    """Compile the kernel. Returns its launch options, and how many of its programs fill the card."""
    options: dict[str, Any] = {"num_warps": tiling.warps, **card.early_start}
    if tiling.is_portable:
        return options | {"num_stages": 1}, 2 * card.multiprocessors
    # Where ptxas spills to stay within a limit, ours or its own, differs from one card and release to the next.
    others = OTHER_REGISTER_LIMITS[(tiling.registers or 255) >= OTHER_REGISTER_LIMITS[0] :]
    for limit in (tiling.registers, *others):
        options["maxnreg"] = limit
        compiled = kernel.warmup(*arguments, grid=(1,), **options)
        compiled._init_handles()  # which finds out `n_regs` and `n_spills`
        if not compiled.n_spills:
            break
    return options, tuning.resident_programs(card, tiling.warps, compiled.n_regs, compiled.metadata.shared)


def _multiply_few(x: torch.Tensor, weight: PackedWeight, out: torch.Tensor, bias: torch.Tensor | None) -> None:
    card, layout = card_of(x.device), weight.layout
    variants = _variants(card, layout, tuning.MATVEC_TOKENS, x.dtype, bias is None, routed=False)
    for index, (slab, (tiling, constants, fits)) in enumerate(zip(layout.slabs, variants, strict=True)):
        arguments = (
            *(x, weight.data, out, bias, codebook(slab.format, x.device), x.stride(0), layout.rows, slab.first_row),
            *(slab.rows, len(x), int(index == 0), int(index + 1 < len(variants)), *constants),
        )
        if not fits:
            fits[1] = _fit(gguf_matvec, card, tiling, arguments)
        (options, room), to_a_tile = fits[1], TILE_ROWS // tiling.rows
        rounds = -(-slab.tiles // max(1, room // to_a_tile))
        gguf_matvec[(-(-slab.tiles // rounds) * to_a_tile,)](*arguments, **options)


def multiply(
    x: torch.Tensor,
    weight: PackedWeight,
    out: torch.Tensor,
    tile: int,
    token_tiles: int,
    bias: torch.Tensor | None = None,
    routes: torch.Tensor | None = None,
    fresh_routes: bool = False,
) -> list[SharedTiles]:
    """`out = x @ weight.T + bias`, from `prepared` activations, in `token_tiles` tiles of `tile` tokens.

    With `routes`, each row of `x` feeds as many neighbouring rows of `out` as it has experts. They are
    `fresh_routes` if the kernel before may still be writing them.
    """
    device, layout, routed = x.device, weight.layout, routes is not None
    card, tokens, outputs_per_input = card_of(device), out.shape[0], out.shape[0] // x.shape[0]
    variants = _variants(card, layout, tile, x.dtype, bias is None, routed)
    shared = []  # which also keeps one slab's scratch from being handed to the next
    for index, (slab, (tiling, constants, fits)) in enumerate(zip(layout.slabs, variants, strict=True)):
        turn, has_successor = index % CONCURRENT_LAUNCHES, index + 1 < len(layout.slabs)
        waits_for = NOTHING if turn else ROUTES if fresh_routes else INPUTS
        source = TensorDescriptor.from_tensor(x, [tile, 128], tiling.ring_layout) if tiling.uses_tma else x
        arguments = (
            *(source, weight.data, out, bias, codebook(slab.format, device)),
            *(arrival_counters(device)[turn] if routed else None, routes, x.stride(0), layout.rows, slab.first_row),
            *(slab.rows, tokens, outputs_per_input, waits_for.value, int(has_successor), *constants),
        )
        if outputs_per_input not in fits:
            fits[outputs_per_input] = _fit(KERNELS[True], card, tiling, (torch.float32, 0, *arguments))
        options, room = fits[outputs_per_input]
        # Slabs run side by side. With large tiles, sharing the card beats cutting each slab finely enough to fill it.
        room = room if tile < 64 else max(1, room * slab.rows // layout.rows)
        tiles = -(-slab.rows // tiling.rows) * token_tiles
        programs, shares_tiles = tuning.split(tiles, slab.steps, tile, room, routed)
        slots = x.new_empty(2 * programs * tiling.rows * tile if shares_tiles else 1, dtype=torch.float32)
        KERNELS[not tiling.is_portable][(programs,)](slots, int(shares_tiles), *arguments, **options)
        if shares_tiles:
            shared.append(SharedTiles(slots, slab, tiling, tiles, min(programs, tiles * slab.steps)))
    return shared


def multiply_dense(
    x: torch.Tensor, weight: PackedWeight, out: torch.Tensor, tile: int, bias: torch.Tensor | None
) -> list[SharedTiles]:
    """`multiply` for a layer without experts. The tiles that are returned have yet to be added up."""
    if tile == tuning.MATVEC_TOKENS:
        _multiply_few(x, weight, out, bias)
        return []
    return multiply(x, weight, out, tile, -(-len(x) // tile), bias)
