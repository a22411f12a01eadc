"""A layer of routed experts, from the router's choice to the weighted sum. The host never learns that choice."""

from typing import NamedTuple

import torch

from gguf_kernels import routing
from gguf_kernels.device import card_of, runs_triton
from gguf_kernels.layout import Layout
from gguf_kernels.ops import define_op, require_activations, require_bias, require_same_device
from gguf_kernels.product import tuning
from gguf_kernels.product.inputs import ACTIVATIONS, prepared, require_activation
from gguf_kernels.product.launch import multiply
from gguf_kernels.weight import PackedWeight

SCRATCH_BYTES = 448 << 20


class Experts(NamedTuple):
    """What stays the same from batch to batch."""

    gate_up: PackedWeight
    down: PackedWeight
    activation: str = "silu"
    expert_map: torch.Tensor | None = None
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @property
    def held(self) -> int:
        return self.gate_up.layout.experts

    @property
    def known(self) -> int:
        """How many experts the router chooses from."""
        return self.held if self.expert_map is None else len(self.expert_map)


def fused_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, layer: Experts, tile: int, out: torch.Tensor
) -> None:
    pairs, gate_up, down = ids.numel(), layer.gate_up, layer.down
    tiles = routing.most_tiles(pairs, layer.held, tile)
    routes = routing.route(ids, layer.expert_map, layer.known, layer.held, tile)
    # Three matmuls in a row keep the contract of one only if their results stay in float32.
    hidden = x.new_empty(pairs, gate_up.layout.rows, dtype=torch.float32)
    inputs = prepared(x, gate_up.layout, tile, x.dtype)
    multiply(inputs, gate_up, hidden, tile, tiles, layer.gate_up_bias, routes, fresh_routes=True)
    hidden = prepared(hidden, down.layout, tile, x.dtype, layer.activation)
    results = x.new_empty(pairs, down.layout.rows, dtype=torch.float32)
    multiply(hidden, down, results, tile, tiles, layer.down_bias, routes)
    routing.combine(results, ids, layer.expert_map, layer.known, weights, out)


def _in_chunks(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, layer: Experts, out: torch.Tensor) -> None:
    if x.dtype == torch.float32:
        raise TypeError("On a GPU, routed experts take bfloat16 or float16 activations, not float32")
    (tokens, top), hidden, width = ids.shape, layer.down.layout.width, x.shape[1]
    token_bytes = top * 2 * (hidden + max(4 * hidden, 2 * width)) + 4 * width
    size = -(-tokens // -(-tokens * token_bytes // SCRATCH_BYTES))
    tile = tuning.routed_token_tile(card_of(x.device), layer.gate_up.layout, size * top / layer.known)
    ids, weights = ids.int().contiguous(), weights.float().contiguous()
    for first in range(0, tokens, size):
        chunk = slice(first, first + size)
        fused_experts(x[chunk], ids[chunk], weights[chunk], layer, tile, out[chunk])


def _dense_experts(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, layer: Experts) -> torch.Tensor:
    def project(inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        dense = weight.dense()[expert]
        return (inputs.to(dense.dtype) @ dense.T).float() + (0 if bias is None else bias[expert])

    total = torch.zeros(len(x), layer.down.layout.rows, dtype=torch.float32, device=x.device)
    for chosen in ids[(ids >= 0) & (ids < layer.known)].unique().tolist():
        expert = chosen if layer.expert_map is None else int(layer.expert_map[chosen])
        if expert >= 0:
            token, choice = torch.where(ids == chosen)
            gate, up = project(x[token], layer.gate_up, layer.gate_up_bias, expert).chunk(2, 1)
            result = project(ACTIVATIONS[layer.activation](gate, up), layer.down, layer.down_bias, expert)
            total.index_add_(0, token, result * weights[token, choice, None].float())
    return total.to(x.dtype)


def _check(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, layer: Experts) -> None:
    first, second = layer.gate_up.layout, layer.down.layout
    require_same_device(layer.gate_up.data, x=x, topk_ids=ids, topk_weights=weights, down=layer.down.data)
    require_same_device(
        layer.gate_up.data, expert_map=layer.expert_map, gate_up_bias=layer.gate_up_bias, down_bias=layer.down_bias
    )
    require_activations(x, first.width)
    require_bias(layer.gate_up_bias, first.experts, first.rows)
    require_bias(layer.down_bias, second.experts, second.rows)
    if (first.rows, first.width, first.experts) != (2 * second.width, second.rows, second.experts):
        raise ValueError(f"`down` does not fit `gate_up`: {second} after {first}")
    if x.ndim != 2 or ids.ndim != 2 or len(ids) != len(x) or ids.shape != weights.shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, ids, weights))
        raise ValueError(f"Expected x [tokens, columns], with ids and weights [tokens, top], got {shapes}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"Expert ids must be int32 or int64, got {ids.dtype}")
    require_activation(layer.activation)


def _output(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@define_op(fake=_output)
def gguf_experts(
    x: torch.Tensor,
    down_layout: str,
    down: torch.Tensor,
    gate_up_layout: str,
    gate_up: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: str,
    expert_map: torch.Tensor | None,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
) -> torch.Tensor:
    packed = PackedWeight(gate_up, Layout.named(gate_up_layout)), PackedWeight(down, Layout.named(down_layout))
    layer = Experts(*packed, activation, expert_map, gate_up_bias, down_bias)
    _check(x, ids, weights, layer)
    if not runs_triton(x.device):
        return _dense_experts(x, ids, weights, layer)
    out = _output(x)
    if len(x):
        with torch.cuda.device_of(x):
            _in_chunks(x, ids, weights, layer, out)
    return out


def routed_experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    activation: str = "silu",
    expert_map: torch.Tensor | None = None,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum over its experts of `down(activation(gate(x), up(x)))`.

    `gate_up` has the gate's rows first. `expert_map` gives each id's place among the experts held. An id of -1, or
    one that maps to -1, adds nothing.
    """
    return torch.ops.gguf_kernels.gguf_experts(
        *(x, down.layout.key, down.data, gate_up.layout.key, gate_up.data, topk_ids, topk_weights),
        *(activation, expert_map, gate_up_bias, down_bias),
    )
