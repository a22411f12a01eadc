"""IQ4_NL, IQ4_XS, MXFP4 and NVFP4: each nibble names one of 16 levels, eight of them on either side of zero."""

import torch
import triton
import triton.language as tl
from gguf import quants

from gguf_kernels.formats.bits import field, little_endian, spread, unpack
from gguf_kernels.formats.codes import Decoded, Words, byte_pairs, half_float, small_integer
from gguf_kernels.formats.format import Fields, Format
from gguf_kernels.primitives import pick_bytes


def _magnitudes(levels: tuple[int, ...]) -> tl.constexpr:
    return tl.constexpr(int.from_bytes(bytes(map(abs, levels)), "little"))


IQ4_NEGATIVE, IQ4_POSITIVE = _magnitudes(quants.IQ4_NL.kvalues[:8]), _magnitudes(quants.IQ4_NL.kvalues[8:])
FP4_MAGNITUDES = _magnitudes(quants.MXFP4.kvalues[:8])


def _nibbles(data: torch.Tensor, run: int, negative_first: bool = False) -> torch.Tensor:
    """In column order, with the top bit set on the negative levels."""
    codes = unpack(data, 4, run)
    return spread(codes ^ 8 if negative_first else codes, 4, lanes=1)


def _split_iq4_nl(blocks: torch.Tensor) -> Fields:
    """d | nibbles"""
    return [_nibbles(blocks[:, 2:], 16, negative_first=True), field(blocks, 0)[:, None]], None


def _split_iq4_xs(blocks: torch.Tensor) -> Fields:
    """d | eight 6-bit scales, as top bits and low nibbles | nibbles"""
    scales = unpack(blocks[:, 4:8], 4) | unpack(blocks[:, 2:4], 2) << 4
    return [_nibbles(blocks[:, 8:], 16, negative_first=True), scales.int()], field(blocks, 0)


def _split_mxfp4(blocks: torch.Tensor) -> Fields:
    """E8M0 scale | nibbles"""
    return [_nibbles(blocks[:, 1:], 16), blocks[:, :1].int()], None


def _split_nvfp4(blocks: torch.Tensor) -> Fields:
    """four unsigned E4M3 scales | nibbles. ggml reads the code for NaN as zero."""
    scales = blocks[:, :4].masked_fill(blocks[:, :4] == 127, 0)
    return [_nibbles(blocks[:, 4:], 8), little_endian(scales, 2)], None


@triton.jit
def _level_pairs(words: Words, POSITIVE: tl.constexpr, NEGATIVE: tl.constexpr, HALVES: tl.constexpr) -> Words:
    """No magnitude reaches 128, so the table of the wrong side answers each nibble with a sign of zero."""
    pairs: Words = ()
    for quad in tl.static_range(8):
        nibbles = words[quad // 2] >> quad % 2 * 16
        above = pick_bytes(POSITIVE & 0xFFFF_FFFF, POSITIVE >> 32, nibbles, HALVES)
        below = pick_bytes(NEGATIVE & 0xFFFF_FFFF, NEGATIVE >> 32, nibbles ^ 0x8888, HALVES)
        pairs += byte_pairs(above + 0x8080_8080 - below, 128, HALVES)
    return pairs


@triton.jit
def _decode_iq4_nl(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return _level_pairs(words, IQ4_POSITIVE, IQ4_NEGATIVE, HALVES), (half_float(words[4]),), ()


@triton.jit
def _decode_iq4_xs(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    scale = half_float(block) * small_integer(words[4], 0, 8, 32)
    return _level_pairs(words, IQ4_POSITIVE, IQ4_NEGATIVE, HALVES), (scale,), ()


@triton.jit
def _decode_mxfp4(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    # The levels are doubled to make them integers, so the scale is halved. Exponent 0 means 2 ** -127.
    scale = tl.maximum((words[4] & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    scale = tl.where(words[4] & 255 == 255, 2.0**127, scale * 0.5)
    return _level_pairs(words, FP4_MAGNITUDES, FP4_MAGNITUDES, HALVES), (scale,), ()


@triton.jit
def _decode_nvfp4(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    # In the place of an fp16's exponent and mantissa, an E4M3 comes out 256 times too small.
    tensor_scale = block.to(tl.float32, bitcast=True) * 128.0
    scales = half_float(words[4] << 7 & 0x3F80) * tensor_scale, half_float(words[4] >> 1 & 0x3F80) * tensor_scale
    return _level_pairs(words, FP4_MAGNITUDES, FP4_MAGNITUDES, HALVES), scales, ()


FORMATS = (
    Format("IQ4_NL", 20, 32, 18, (128, 16), _split_iq4_nl, _decode_iq4_nl),
    Format("IQ4_XS", 23, 256, 136, (128, 8), _split_iq4_xs, _decode_iq4_xs, block_bits=16),
    Format("MXFP4", 39, 32, 17, (128, 8), _split_mxfp4, _decode_mxfp4),
    Format("NVFP4", 40, 64, 36, (128, 16), _split_nvfp4, _decode_nvfp4, block_bits=32, scaled_by_tensor=True),
)
