"""GGUF's block formats as torch tensors, with Triton kernels that multiply them as they are."""

from gguf_kernels.experts import Experts, routed_experts
from gguf_kernels.formats import FORMATS
from gguf_kernels.layout import Interleave, Layout, Segment
from gguf_kernels.linear import feed_forward, matmul
from gguf_kernels.product.inputs import ACTIVATIONS
from gguf_kernels.unpacking import dequantize, embedding
from gguf_kernels.warming import warm_up
from gguf_kernels.weight import PackedWeight, allocate, pack

__all__ = [
    "ACTIVATIONS",
    "FORMATS",
    "Experts",
    "Interleave",
    "Layout",
    "PackedWeight",
    "Segment",
    "allocate",
    "dequantize",
    "embedding",
    "feed_forward",
    "matmul",
    "pack",
    "routed_experts",
    "warm_up",
]
