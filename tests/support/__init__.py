"""Test files, made by llama.cpp's own tools on first use. Every path returned is shared: never write to it."""

from tests.support.contents import Contents, Tensor, ggml_dequantize
from tests.support.models import FAMILIES, checkpoint, dense_twin, mixed_file, model_file
from tests.support.outside import triton_folder, vocab_file
from tools.demo_model import smollm2, smollm2_checkpoint, smolvlm

__all__ = [
    "FAMILIES",
    "Contents",
    "Tensor",
    "checkpoint",
    "dense_twin",
    "ggml_dequantize",
    "mixed_file",
    "model_file",
    "smollm2",
    "smollm2_checkpoint",
    "smolvlm",
    "triton_folder",
    "vocab_file",
]
