"""Opaque torch operators: `torch.compile` must not freeze a choice that depends on the number of tokens."""

from collections.abc import Callable
from typing import TypeVar

import torch

Operator = TypeVar("Operator", bound=Callable[..., torch.Tensor])
_LIBRARY = torch.library.Library("gguf_kernels", "DEF")


def define_op(fake: Callable[..., torch.Tensor]) -> Callable[[Operator], Operator]:
    """Register a function as `torch.ops.gguf_kernels.NAME`. `torch.library.custom_op` costs more on every call."""

    def register(function: Operator) -> Operator:
        _LIBRARY.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gguf_kernels::{function.__name__}", fake, lib=_LIBRARY)
        return function

    return register


def require_same_device(data: torch.Tensor, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != data.device:
            raise ValueError(f"The weight is on {data.device}, but `{name}` is on {tensor.device}")


def require_activations(x: torch.Tensor, width: int) -> None:
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"Activations must be bfloat16, float16 or float32, got {x.dtype}")
    if x.ndim == 0 or x.shape[-1] != width:
        raise ValueError(f"The weight takes {width} columns, but the activations have the shape {tuple(x.shape)}")


def require_bias(bias: torch.Tensor | None, *shape: int) -> None:
    if bias is not None and (bias.shape != shape or not bias.is_contiguous()):
        raise ValueError(f"The bias must be contiguous and of shape {shape}, got {tuple(bias.shape)}")


def aligned_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor, copied only if a kernel would need another variant for it."""
    fits = tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if fits else tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
