"""Rewire a model's blocks so that fewer small kernels stand between its matmuls, during which no weights are read."""

from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.platforms import current_platform
from vllm.utils.torch_utils import aux_stream

import gguf_kernels
from gguf_core.engine.linear import GGUFLinearMethod
from gguf_core.engine.packed import KernelUses

_PARTS = {"gate_up_proj", "act_fn", "down_proj"}


class DeferredMethod(GGUFLinearMethod):
    """A gate and up projection that hands its input on, for the down projection to run the whole block."""

    def __init__(self, plain: GGUFLinearMethod) -> None:
        self.weights, self.matrix = plain.weights, plain.matrix

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return x


class FeedForwardMethod(GGUFLinearMethod):
    """That down projection."""

    def __init__(self, plain: GGUFLinearMethod, gate_up: Any, activation: str) -> None:
        self.weights, self.matrix, self.gate_up, self.activation = plain.weights, plain.matrix, gate_up, activation

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return gguf_kernels.feed_forward(x, *self._block(layer))

    def declare_kernels(self, layer: Any, uses: KernelUses) -> None:
        uses.feed_forwards.append(self._block(layer))

    def _block(self, layer: Any) -> tuple[gguf_kernels.PackedWeight, gguf_kernels.PackedWeight, str]:
        return self.gate_up.quant_method.matrix.on(self.gate_up.weight), self.matrix.on(layer.weight), self.activation


def fuse_blocks(model: Any, vllm_config: Any) -> None:
    if vllm_config.lora_config:  # an adapter needs each layer's own input
        return
    for block in list(model.modules()):
        _fuse_feed_forward(block)
        if not vllm_config.parallel_config.use_ubatching:
            _overlap_delta_gates(block)


def _fuse_feed_forward(block: Any) -> None:
    # Any further part might stand between the projections. A shared expert's gate does not.
    if dict(block.named_children()).keys() - {"expert_gate"} != _PARTS:
        return
    gate_up, down, activation = block.gate_up_proj, block.down_proj, _name_of(block.act_fn)
    if activation and all(_is_packed(layer) and layer.bias is None for layer in (gate_up, down)):
        gate_up.quant_method, block.act_fn = DeferredMethod(gate_up.quant_method), torch.nn.Identity()
        down.quant_method = FeedForwardMethod(down.quant_method, gate_up, activation)


def _overlap_delta_gates(block: Any) -> None:
    """vLLM gives Qwen3.5's tiny `in_proj_ba` a second stream only if it is dense, and cuBLAS then finds no room."""
    if hasattr(block, "_ba_stream") and _is_packed(block.in_proj_ba) and current_platform.is_cuda():
        block._ba_stream, block._ba_events = aux_stream(), (torch.cuda.Event(), torch.cuda.Event())


def _is_packed(layer: Any) -> bool:
    return type(layer.quant_method) is GGUFLinearMethod


def _name_of(activation: Any) -> str | None:
    if type(activation) is GeluAndMul:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return "silu" if type(activation) is SiluAndMul else None
