"""Compiling every variant that a model's layers can need, so that no request waits for the compiler."""

from collections.abc import Iterable

import torch

from gguf_kernels import routing
from gguf_kernels.device import card_of, runs_triton
from gguf_kernels.experts import Experts, fused_experts
from gguf_kernels.layout import Layout
from gguf_kernels.linear import dense_matmul, fused_matmul
from gguf_kernels.product import tuning
from gguf_kernels.product.inputs import prepared, prepared_from_parts
from gguf_kernels.product.parts import SharedTiles, sum_into
from gguf_kernels.unpacking import embedding
from gguf_kernels.weight import PackedWeight


def _zeros(weight: PackedWeight, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype or weight.layout.dtype, device=weight.data.device)


def _no_parts(layout: Layout, out: torch.Tensor) -> list[SharedTiles]:
    """Whether tiles are shared depends on the number of tokens, so a warm-up's own matmul may not come to it."""
    card, slots = card_of(out.device), out.new_empty(1, dtype=torch.float32)
    tile = tuning.token_tile(card, layout, len(out))
    return [SharedTiles(slots, slab, tuning.tiling(card, layout, slab, tile, False), 1, 1) for slab in layout.slabs]


def _warm_dense(weight: PackedWeight, has_bias: bool) -> None:
    layout, card = weight.layout, card_of(weight.data.device)
    bias = _zeros(weight, layout.rows) if has_bias else None
    dense_matmul(_zeros(weight, 1, layout.width), weight, bias, _zeros(weight, 1, layout.rows))
    if layout.dtype != torch.float32:
        for tokens in (1, *tuning.token_tiles(card, layout)):
            out = _zeros(weight, tokens, layout.rows)
            fused_matmul(_zeros(weight, tokens, layout.width), weight, bias, out)
            sum_into(out, _no_parts(layout, out), bias)


def _warm_activation(weight: PackedWeight, activation: str) -> None:
    layout = weight.layout
    for tile in (0, *tuning.token_tiles(card_of(weight.data.device), layout)):
        prepared(_zeros(weight, 1, 2 * layout.width), layout, tile, layout.dtype, activation)


def _warm_feed_forward(gate_up: Layout, down: PackedWeight, activation: str) -> None:
    card = card_of(down.data.device)
    for tokens in {*tuning.token_tiles(card, gate_up), *tuning.token_tiles(card, down.layout)}:
        hidden, tile = _zeros(down, tokens, gate_up.rows), tuning.token_tile(card, down.layout, tokens)
        prepared_from_parts(hidden, _no_parts(gate_up, hidden), down.layout, tile, activation)


def _warm_experts(layer: Experts, top: int) -> None:
    weight = layer.gate_up
    x, out = _zeros(weight, 1, weight.layout.width), _zeros(weight, 1, layer.down.layout.rows)
    ids, weights = _zeros(weight, 1, top, dtype=torch.int32), _zeros(weight, 1, top, dtype=torch.float32)
    for tile in tuning.token_tiles(card_of(x.device), weight.layout):
        fused_experts(x, ids, weights, layer, tile, out)
    for pairs in (*routing.CHUNKS, routing.CHUNKS[-1] + 1):
        routing.route(_zeros(weight, pairs, dtype=torch.int32), layer.expert_map, layer.known, layer.held, tile)


def warm_up(
    dense: Iterable[tuple[PackedWeight, bool]] = (),
    embeddings: Iterable[PackedWeight] = (),
    experts: Iterable[tuple[Experts, int]] = (),
    gated: Iterable[tuple[PackedWeight, str]] = (),
    feed_forwards: Iterable[tuple[PackedWeight, PackedWeight, str]] = (),
) -> None:
    """Run each kernel once, on activations of each layout's dtype.

    `dense` pairs a weight with whether it has a bias, and `experts` pairs a layer with how many a token takes.
    `gated` pairs those of the dense weights that take an activation with its name. `feed_forwards` has the
    arguments of `feed_forward` after `x`, whose weights need not be named again.
    """
    dense, gated = list(dense), list(gated)
    for gate_up, down, activation in feed_forwards:
        dense += (gate_up, False), (down, False)
        gated.append((down, activation))
        if runs_triton(down.data.device):
            _warm_feed_forward(gate_up.layout, down, activation)
    kinds = {(weight.layout, has_bias): weight for weight, has_bias in dense if runs_triton(weight.data.device)}
    for (_, has_bias), weight in kinds.items():
        _warm_dense(weight, has_bias)
    for weight, activation in gated:
        if runs_triton(weight.data.device):
            _warm_activation(weight, activation)
    for weight in embeddings:
        embedding(_zeros(weight, 1, dtype=torch.int64), weight, weight.layout.dtype)
    for layer, top in experts:
        if runs_triton(layer.gate_up.data.device):
            _warm_experts(layer, top)
