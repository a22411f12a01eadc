"""F32, F16 and BF16, so that a fused layer or a set of experts may mix them with quantized types."""

import torch
import triton
import triton.language as tl

from gguf_kernels.formats.codes import Words
from gguf_kernels.formats.format import Fields, Format
from gguf_kernels.primitives import low_float


def _split(groups: torch.Tensor) -> Fields:
    return list(groups.contiguous().view(torch.int32)[:, None].split(4, dim=2)), None


@triton.jit
def _widen(words: Words, BF16: tl.constexpr) -> Words:
    values: Words = ()
    for index in tl.static_range(16):
        values += (low_float(words[index], BF16), low_float(words[index] >> 16, BF16))
    return values


@triton.jit
def _decode_f32(words: Words) -> Words:
    values: Words = ()
    for index in tl.static_range(32):
        values += (words[index].to(tl.float32, bitcast=True),)
    return values


@triton.jit
def _decode_f16(words: Words) -> Words:
    return _widen(words, False)


@triton.jit
def _decode_bf16(words: Words) -> Words:
    return _widen(words, True)


FORMATS = (
    Format("F32", 0, 1, 4, (128,) * 8, _split, _decode_f32),
    Format("F16", 1, 1, 2, (128,) * 4, _split, _decode_f16),
    Format("BF16", 30, 1, 2, (128,) * 4, _split, _decode_bf16),
)
