"""The matrices that the kernel benchmark times, fused as vLLM fuses them."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.synthetic import MODELS, list_tensors


class Layer(NamedTuple):
    name: str
    segments: tuple[tuple[str, int], ...]
    """Format names and rows."""
    width: int

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.segments)


_FUSED = {
    "qkv": ("blk.3.attn_q", "blk.3.attn_k", "blk.3.attn_v"),
    "attention out": ("blk.3.attn_output",),
    "delta in": ("blk.0.attn_qkv", "blk.0.attn_gate"),
    "delta gates": ("blk.0.ssm_beta", "blk.0.ssm_alpha"),
    "gate and up": ("blk.0.ffn_gate", "blk.0.ffn_up"),
    "down": ("blk.11.ffn_down",),
    "finer down": ("blk.0.ffn_down",),
    "shared gate and up": ("blk.0.ffn_gate_shexp", "blk.0.ffn_up_shexp"),
    "shared down": ("blk.11.ffn_down_shexp",),
    "head": ("output",),
}


def _model_layers() -> Iterator[Layer]:
    """A delta net's output has the shape of the attention's in all three models."""
    for model in ("qwen3-8b", "qwen35-27b", "qwen35-35b-a3b"):
        tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in list_tensors(MODELS[model])}
        for role, names in _FUSED.items():
            if names[0] in tensors:
                segments = tuple((tensors[name].type.name, tensors[name].shape[0]) for name in names)
                rows, width = sum(rows for _, rows in segments), tensors[names[0]].shape[1]
                types = "+".join(dict.fromkeys(name for name, _ in segments))
                yield Layer(f"{model} {role}, {rows} x {width} {types}", segments, width)


MODEL_LAYERS = list(_model_layers())
OTHER_LAYERS = [
    Layer(f"{name}, {rows} x {width} Q4_K", (("Q4_K", rows),), width)
    for name, rows, width in (
        ("Llama 3 8B down", 4096, 14336),
        ("Llama 3 70B qkv", 10240, 8192),
        ("Llama 3 70B down", 8192, 28672),
        ("Llama 3.2 3B gate and up", 16384, 3072),
        ("Qwen2.5 7B qkv", 4608, 3584),
        ("Qwen2.5 7B gate and up", 37888, 3584),
        ("Qwen3 4B down", 2560, 9728),
        ("Gemma 3 12B down", 3840, 15360),
        ("Gemma 3 27B gate and up", 43008, 5376),
        ("Phi-4 attention out", 5120, 5120),
    )
]
"""Shapes of other models, to check the launch settings."""
