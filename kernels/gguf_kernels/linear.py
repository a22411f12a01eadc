"""`x @ weight.T`: fused for small batches, and through the dense GEMM for large ones."""

import os

import torch
import torch.nn.functional as functional

from gguf_kernels.device import card_of, runs_triton
from gguf_kernels.layout import TILE_ROWS, Layout
from gguf_kernels.ops import define_op, require_activations, require_bias, require_same_device
from gguf_kernels.product import tuning
from gguf_kernels.product.inputs import ACTIVATIONS, prepared, prepared_from_parts, require_activation
from gguf_kernels.product.launch import multiply_dense
from gguf_kernels.product.parts import sum_into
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


def _is_fused(x: torch.Tensor, weight: PackedWeight) -> bool:
    return x.dtype != torch.float32 and 0 < len(x) <= fused_token_limit(weight)


def _tile(x: torch.Tensor, weight: PackedWeight) -> int:
    return tuning.dense_token_tile(card_of(x.device), weight.layout, len(x))


def fused_matmul(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None = None
) -> None:
    tile = _tile(x, weight)
    sum_into(out, multiply_dense(prepared(x, weight.layout, tile, x.dtype, activation), weight, out, tile, bias), bias)


def _fused_feed_forward(
    x: torch.Tensor, gate_up: PackedWeight, down: PackedWeight, activation: str, out: torch.Tensor
) -> None:
    first, second, hidden = _tile(x, gate_up), _tile(x, down), x.new_empty(len(x), gate_up.layout.rows)
    shared = multiply_dense(prepared(x, gate_up.layout, first, x.dtype), gate_up, hidden, first, None)
    inputs = prepared_from_parts(hidden, shared, down.layout, second, activation)
    sum_into(out, multiply_dense(inputs, down, out, second, None), None)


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


def _check(x: torch.Tensor, weight: PackedWeight, width: int) -> None:
    require_same_device(weight.data, x=x)
    require_activations(x, width)
    if weight.layout.experts > 1:
        raise ValueError(f"A weight of {weight.layout.experts} experts needs `routed_experts`")


@define_op(fake=_output)
def gguf_linear(
    x: torch.Tensor, data: torch.Tensor, layout: str, bias: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    weight = PackedWeight(data, Layout.named(layout))
    rows, width = weight.layout.rows, weight.layout.width * (1 if activation is None else 2)
    if activation is not None:
        require_activation(activation)
    _check(x, weight, width)
    require_same_device(data, bias=bias)
    require_bias(bias, rows)
    if not runs_triton(data.device):
        dense = weight.dense()[0]
        inputs = x if activation is None else ACTIVATIONS[activation](*x.float().chunk(2, -1))
        return functional.linear(inputs.to(dense.dtype), dense, bias if bias is None else bias.to(dense.dtype)).to(
            x.dtype
        )
    out = _output(x, data, layout)
    if tokens := out.numel() // rows:
        x = x.reshape(tokens, width)
        with torch.cuda.device_of(data):
            product = fused_matmul if _is_fused(x, weight) else dense_matmul
            product(x, weight, bias, out.view(tokens, rows), activation)
    return out


@define_op(fake=_output)
def gguf_feed_forward(
    x: torch.Tensor, down_data: torch.Tensor, down_layout: str, data: torch.Tensor, layout: str, activation: str
) -> torch.Tensor:
    gate_up, down = PackedWeight(data, Layout.named(layout)), PackedWeight(down_data, Layout.named(down_layout))
    if gate_up.layout.rows != 2 * down.layout.width or down.layout.experts > 1:
        raise ValueError(f"`down` does not fit `gate_up`: {down.layout} after {gate_up.layout}")
    require_activation(activation)
    require_same_device(data, down=down_data)
    _check(x, gate_up, gate_up.layout.width)
    flat = x.reshape(-1, x.shape[-1])
    if not (runs_triton(data.device) and _is_fused(flat, gate_up) and _is_fused(flat, down)):
        return gguf_linear(gguf_linear(x, data, layout, None, None), down_data, down_layout, None, activation)
    out = _output(x, down_data, down_layout)
    with torch.cuda.device_of(data):
        _fused_feed_forward(flat, gate_up, down, activation, out.view(len(flat), -1))
    return out


def matmul(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None = None, activation: str | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias`, for activations of any leading shape.

    With a gated `activation`, `x` is twice as wide: the gate's columns, and then the up projection's.
    """
    return torch.ops.gguf_kernels.gguf_linear(x, weight.data, weight.layout.key, bias, activation)


def feed_forward(x: torch.Tensor, gate_up: PackedWeight, down: PackedWeight, activation: str = "silu") -> torch.Tensor:
    """`matmul(matmul(x, gate_up), down, activation=activation)`, in one launch fewer."""
    operands = down.data, down.layout.key, gate_up.data, gate_up.layout.key
    return torch.ops.gguf_kernels.gguf_feed_forward(x, *operands, activation)
