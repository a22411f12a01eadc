"""Move a feed-forward block's activation into its down projection.

vLLM's own kernel for it takes five microseconds of a step, during which no weights are read. Ours lets the
projection start early, and for large batches is the same launch that reorders the input.
"""

from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

import gguf_kernels
from gguf_core.engine.linear import GGUFLinearMethod
from gguf_core.engine.packed import KernelUses

_PARTS = {"gate_up_proj", "act_fn", "down_proj"}


class GatedLinearMethod(GGUFLinearMethod):
    """A linear layer whose input is a gate and an up projection, side by side."""

    def __init__(self, plain: GGUFLinearMethod, activation: str) -> None:
        super().__init__(plain.weights)
        self.matrix, self.activation = plain.matrix, activation

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return gguf_kernels.matmul(x, self.matrix.on(layer.weight), bias, self.activation)

    def declare_kernels(self, layer: Any, uses: KernelUses) -> None:
        super().declare_kernels(layer, uses)
        uses.gated.append((self.matrix.on(layer.weight), self.activation))


def fold_activations(model: Any) -> None:
    for block in list(model.modules()):
        # Any further part might stand between the activation and the projection. A shared expert's gate does not.
        if dict(block.named_children()).keys() - {"expert_gate"} != _PARTS:
            continue
        if (activation := _name_of(block.act_fn)) and type(block.down_proj.quant_method) is GGUFLinearMethod:
            block.down_proj.quant_method = GatedLinearMethod(block.down_proj.quant_method, activation)
            block.act_fn = torch.nn.Identity()


def _name_of(activation: Any) -> str | None:
    if type(activation) is GeluAndMul:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return "silu" if type(activation) is SiluAndMul else None
