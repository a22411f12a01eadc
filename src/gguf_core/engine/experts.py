"""Quantized routed experts. vLLM routes the tokens and runs any shared expert."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import gguf_kernels
from gguf_core.engine.packed import KernelUses, PackedMatrix, PackedMethod, require_shape
from gguf_core.engine.reading import dense_values
from gguf_core.errors import refusal
from gguf_core.plan import Weight
from gguf_core.slicing import Piece, expert_share

_UNSUPPORTED_SETTINGS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")


class GGUFExpertsMethod(PackedMethod, FusedMoEMethodBase):
    """`matrices` are gate, up and down, each of its own type; `biases` are theirs, or none."""

    def __init__(self, moe: Any, matrices: Sequence[Weight], biases: Sequence[Weight]) -> None:
        super().__init__(moe)
        self.matrices, self.biases = matrices, biases
        self.weights = [*matrices, *biases]
        self.activation: str = moe.activation.value

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._require_supported(layer)
        gate, up, down = self.matrices
        width = intermediate_size_per_partition * self.moe.tp_size
        require_shape([gate, up], (layer.global_num_experts, 2 * width, hidden_size))
        self.held = expert_share(down, self.moe.tp_rank, self.moe.tp_size)
        hidden = range(hidden_size)
        pieces = [Piece(gate, self.held), Piece(up, self.held)]
        self.gate_up = PackedMatrix(pieces, hidden, params_dtype, num_experts)
        self.down = PackedMatrix([Piece(down, hidden)], self.held, params_dtype, num_experts)
        layer.register_parameter("w13_weight", self.gate_up.allocate())
        layer.register_parameter("w2_weight", self.down.allocate())
        for name, size in (("w13_bias", 2 * len(self.held)), ("w2_bias", hidden_size)):
            zeros = torch.zeros(num_experts, size, dtype=params_dtype) if self.biases else None
            bias = None if zeros is None else torch.nn.Parameter(zeros, requires_grad=False)
            layer.register_parameter(name, bias)

    def _require_supported(self, layer: Any) -> None:
        unsupported = [name for name in _UNSUPPORTED_SETTINGS if getattr(layer, name)]
        if self.activation not in gguf_kernels.ACTIVATIONS:
            unsupported.append(f"the activation {self.activation}")
        if layer.apply_router_weight_on_input and layer.top_k > 1:
            unsupported.append("weighting the input of more than one expert")
        if unsupported:
            cause = f"quantized experts do not support {', '.join(unsupported)}"
            raise refusal(self.weights[0].source.path, cause, "Serve the original checkpoint")

    def load(self, layer: Any) -> Iterator[torch.nn.Parameter]:
        experts = _local_experts(layer)
        for matrix, parameter in ((self.gate_up, layer.w13_weight), (self.down, layer.w2_weight)):
            matrix.fill(parameter, experts)
            yield parameter
        if self.biases:
            gate, up, down = (dense_values(bias)[list(experts)] for bias in self.biases)
            held = list(self.held)
            layer.w13_bias.data.copy_(torch.cat([gate[:, held], up[:, held]], dim=1))
            # The ranks' outputs are summed, so only one of them adds this bias.
            layer.w2_bias.data.copy_(down * (self.moe.tp_rank == 0))
            yield from (layer.w13_bias, layer.w2_bias)

    def declare_kernels(self, layer: Any, uses: KernelUses) -> None:
        gate_up, down = self.gate_up.on(layer.w13_weight), self.down.on(layer.w2_weight)
        experts = gguf_kernels.Experts(gate_up, down, self.activation, layer.expert_map, layer.w13_bias, layer.w2_bias)
        uses.experts.append((experts, layer.top_k))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if layer.apply_router_weight_on_input:  # Llama 4, whose tokens have one expert each
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return gguf_kernels.routed_experts(
            x,
            topk_ids,
            topk_weights,
            self.gate_up.on(layer.w13_weight),
            self.down.on(layer.w2_weight),
            activation=self.activation,
            expert_map=layer.expert_map,
            gate_up_bias=layer.w13_bias,
            down_bias=layer.w2_bias,
        )


def _local_experts(layer: Any) -> range:
    """This rank's experts in slot order. vLLM places them in a block or round robin."""
    if layer.expert_map is None:
        return range(layer.global_num_experts)
    slots = {slot: expert for expert, slot in enumerate(layer.expert_map.tolist()) if slot >= 0}
    experts = [slots[slot] for slot in range(len(slots))]
    spaced = range(experts[0], experts[-1] + 1, experts[1] - experts[0] if experts[1:] else 1)
    if list(spaced) != experts:
        raise NotImplementedError(f"GGUF experts cannot be placed as {experts}")
    return spaced
