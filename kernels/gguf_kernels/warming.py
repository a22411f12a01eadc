"""Compiling every variant that a model's layers can need, so that no request waits for the compiler."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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

Call = Callable[[], object]
_ANY_SIZE = 0
"""In place of a tile, for kernels that have none."""


def _zeros(weight: PackedWeight, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype or weight.layout.dtype, device=weight.data.device)


def _tiles(weight: PackedWeight, layout: Layout | None = None) -> tuple[int, ...]:
    return tuning.token_tiles(card_of(weight.data.device), layout or weight.layout)


def _no_parts(layout: Layout, out: torch.Tensor) -> list[SharedTiles]:
    """Whether tiles are shared depends on the number of tokens, so a warm-up's own matmul may not come to it."""
    card, slots = card_of(out.device), out.new_empty(1, dtype=torch.float32)
    tile = tuning.token_tile(card, layout, len(out))
    return [SharedTiles(slots, slab, tuning.tiling(card, layout, slab, tile, False), 1, 1) for slab in layout.slabs]


def _dense_calls(weight: PackedWeight, has_bias: bool) -> Iterator[tuple[int, Call]]:
    def multiply(tokens: int) -> None:
        x, out = _zeros(weight, tokens or 1, layout.width), _zeros(weight, tokens or 1, layout.rows)
        bias = _zeros(weight, layout.rows) if has_bias else None
        (fused_matmul if tokens else dense_matmul)(x, weight, bias, out)
        if tokens > tuning.MATVEC_TOKENS:
            sum_into(out, _no_parts(layout, out), bias)

    layout = weight.layout
    for tile in (_ANY_SIZE, *((tuning.MATVEC_TOKENS, *_tiles(weight)) if layout.dtype != torch.float32 else ())):
        yield tile, partial(multiply, tile)


def _activation_calls(weight: PackedWeight, activation: str) -> Iterator[tuple[int, Call]]:
    x, layout = _zeros(weight, 1, 2 * weight.layout.width), weight.layout
    for tile in (_ANY_SIZE, *_tiles(weight)):
        yield _ANY_SIZE, partial(prepared, x, layout, tile, layout.dtype, activation)


def _feed_forward_calls(gate_up: Layout, down: PackedWeight, activation: str) -> Iterator[tuple[int, Call]]:
    def join(tokens: int) -> None:
        hidden = _zeros(down, tokens, gate_up.rows)
        tile = tuning.token_tile(card_of(hidden.device), down.layout, tokens)
        prepared_from_parts(hidden, _no_parts(gate_up, hidden), down.layout, tile, activation)

    for tile in {*_tiles(down), *_tiles(down, gate_up)}:
        yield tile, partial(join, tile)


def _expert_calls(layer: Experts, top: int) -> Iterator[tuple[int, Call]]:
    def multiply(tile: int) -> None:
        x, out = _zeros(weight, 1, weight.layout.width), _zeros(weight, 1, layer.down.layout.rows)
        ids, weights = _zeros(weight, 1, top, dtype=torch.int32), _zeros(weight, 1, top, dtype=torch.float32)
        fused_experts(x, ids, weights, layer, tile, out)

    weight = layer.gate_up
    for tile in _tiles(weight):
        yield tile, partial(multiply, tile)
    for pairs in (*routing.CHUNKS, routing.CHUNKS[-1] + 1):
        ids = _zeros(weight, pairs, dtype=torch.int32)
        yield _ANY_SIZE, partial(routing.route, ids, layer.expert_map, layer.known, layer.held, tile)


def _run(calls: Iterable[Call], stream: torch.cuda.Stream | None = None) -> None:
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    if stream:
        stream.synchronize()


def _compile(calls: Iterable[tuple[int, Call]]) -> None:
    """Half of Triton's work is outside Python, so each tile size has a thread. They share almost no variant.

    Overlapping launches rely on their order, so each thread also has a stream.
    """
    by_tile = collections.defaultdict(list)
    for tile, call in calls:
        by_tile[tile].append(call)
    own = by_tile.pop(_ANY_SIZE, [])
    streams = [torch.cuda.Stream() if torch.cuda.is_available() else None for _ in by_tile]
    with ThreadPoolExecutor() as threads:
        others = threads.map(_run, by_tile.values(), streams)
        _run(own)
        list(others)
    # Threads that meet in a kernel's first call may each make a table of its variants, of which Triton keeps one.
    _run(call for group in (own, *by_tile.values()) for call in group)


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
    kinds: dict[object, Iterator[tuple[int, Call]]] = {}
    for gate_up, down, activation in feed_forwards:
        dense += (gate_up, False), (down, False)
        gated.append((down, activation))
        if runs_triton(down.data.device):
            kinds[gate_up.layout, down.layout, activation] = _feed_forward_calls(gate_up.layout, down, activation)
    kinds |= {(each.layout, bias): _dense_calls(each, bias) for each, bias in dense if runs_triton(each.data.device)}
    kinds |= {
        (each.layout, name): _activation_calls(each, name) for each, name in gated if runs_triton(each.data.device)
    }
    layers = [_expert_calls(layer, top) for layer, top in experts if runs_triton(layer.gate_up.data.device)]
    _compile(call for calls in (*kinds.values(), *layers) for call in calls)
    for weight in embeddings:
        embedding(_zeros(weight, 1, dtype=torch.int64), weight, weight.layout.dtype)
