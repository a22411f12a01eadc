"""`x @ weight.T`: fused for small batches, and through the dense GEMM for large ones."""

import os

import torch
import torch.nn.functional as functional

from gguf_kernels.device import card_of, runs_triton
from gguf_kernels.layout import TILE_ROWS, Layout
from gguf_kernels.ops import define_op, require_activations, require_bias, require_same_device
from gguf_kernels.product import tuning
from gguf_kernels.product.inputs import ACTIVATIONS, prepared, require_activation
from gguf_kernels.product.launch import multiply
from gguf_kernels.unpacking import unpack_rows
from gguf_kernels.weight import PackedWeight

TOKEN_LIMIT_VARIABLE = "VLLM_GGUF_MMQ_MAX_TOKENS"
DENSE_SCRATCH_BYTES = 384 << 20


def fused_token_limit(weight: PackedWeight) -> int:
    """Above this many tokens, the weight is dequantized for the dense GEMM."""
    setting = os.environ.get(TOKEN_LIMIT_VARIABLE)
    if not setting:
        return tuning.fused_token_limit(card_of(weight.data.device), weight.layout)
    if not setting.isdecimal():
        raise ValueError(f"{TOKEN_LIMIT_VARIABLE} is {setting!r}. Set it to a number of tokens, or unset it")
    return int(setting)


def fused_matmul(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None = None
) -> None:
    tile = tuning.token_tile(card_of(x.device), weight.layout, len(x))
    multiply(prepared(x, weight.layout, tile, x.dtype, activation), weight, out, tile, -(-len(x) // tile), bias)


def dense_matmul(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None = None
) -> None:
    rows, width = weight.layout.rows, weight.layout.width
    if activation:
        x = prepared(x, weight.layout, 0, x.dtype, activation)[:, :width]
    chunks = -(-rows * width * x.itemsize // DENSE_SCRATCH_BYTES)
    chunk_rows = -(-rows // chunks // TILE_ROWS) * TILE_ROWS
    scratch = x.new_empty(min(rows, chunk_rows), width)
    for first in range(0, rows, chunk_rows):
        chunk, columns = scratch[: rows - first], slice(first, first + chunk_rows)
        unpack_rows(weight, first, chunk)
        if bias is None:
            torch.mm(x, chunk.T, out=out[:, columns])
        else:
            torch.addmm(bias[columns].to(x.dtype), x, chunk.T, out=out[:, columns])


def _output(x: torch.Tensor, data: torch.Tensor, layout: str, *_: object) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], Layout.named(layout).rows)


@define_op(fake=_output)
def gguf_linear(
    x: torch.Tensor, data: torch.Tensor, layout: str, bias: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    weight = PackedWeight(data, Layout.named(layout))
    rows, width = weight.layout.rows, weight.layout.width * (1 if activation is None else 2)
    if activation is not None:
        require_activation(activation)
    require_same_device(data, x=x, bias=bias)
    require_activations(x, width)
    require_bias(bias, rows)
    if weight.layout.experts > 1:
        raise ValueError(f"A weight of {weight.layout.experts} experts needs `routed_experts`")
    if not runs_triton(data.device):
        dense = weight.dense()[0]
        inputs = x if activation is None else ACTIVATIONS[activation](*x.float().chunk(2, -1))
        return functional.linear(inputs.to(dense.dtype), dense, bias if bias is None else bias.to(dense.dtype)).to(
            x.dtype
        )
    out = _output(x, data, layout)
    if tokens := out.numel() // rows:
        fused = x.dtype != torch.float32 and tokens <= fused_token_limit(weight)
        with torch.cuda.device_of(data):
            product = fused_matmul if fused else dense_matmul
            product(x.reshape(tokens, width), weight, bias, out.view(tokens, rows), activation)
    return out


def matmul(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None = None, activation: str | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias`, for activations of any leading shape.

    With a gated `activation`, `x` is twice as wide: the gate's columns, and then the up projection's.
    """
    return torch.ops.gguf_kernels.gguf_linear(x, weight.data, weight.layout.key, bias, activation)
