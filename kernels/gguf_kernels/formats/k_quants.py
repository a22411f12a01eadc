"""Q2_K to Q6_K: blocks of 256, whose fp16 scale `d` (and `dmin`) multiplies small integer sub-scales."""

import torch
import triton
import triton.language as tl

from gguf_kernels.formats.bits import field, for_bytes, for_pairs, little_endian, side_by_side, unpack
from gguf_kernels.formats.codes import Decoded, Words, half_float, narrow_pairs, small_integer, two_plane_pairs
from gguf_kernels.formats.format import Fields, Format


def _split_q2_k(blocks: torch.Tensor) -> Fields:
    """16 x (4-bit scale, 4-bit minimum) | 2-bit codes | d, dmin"""
    codes = unpack(blocks[:, 16:80], 2, run=32)
    return [for_pairs(codes, 2), little_endian(blocks[:, :16], 2)], field(blocks, 80, 4)


def _split_q3_k(blocks: torch.Tensor) -> Fields:
    """third bits | 2-bit codes | 16 6-bit scales, as low nibbles and top bits | d"""
    low, high = unpack(blocks[:, 32:96], 2, run=32), unpack(blocks[:, :32], 1, run=32)
    scales = unpack(blocks[:, 96:104], 4, run=8) | unpack(blocks[:, 104:108], 2, run=4) << 4
    return [for_bytes(low, 2), for_bytes(high, 1), side_by_side(scales, 8)], field(blocks, 108)


def _scales_and_minimums(blocks: torch.Tensor) -> torch.Tensor:
    """Eight 6-bit scales and minimums, widened to bytes. The last four borrow the top bits of the first four's."""
    scales, minimums, rest = blocks[:, 4:16].int().split(4, dim=1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1)
    return scales | minimums << 8


def _split_q4_k(blocks: torch.Tensor) -> Fields:
    """d, dmin | 12 bytes of sub-scales | nibbles"""
    return [for_pairs(unpack(blocks[:, 16:], 4, run=32), 4), _scales_and_minimums(blocks)], field(blocks, 0, 4)


def _split_q5_k(blocks: torch.Tensor) -> Fields:
    """d, dmin | 12 bytes of sub-scales | fifth bits | nibbles"""
    low, high = unpack(blocks[:, 48:], 4, run=32), unpack(blocks[:, 16:48], 1, run=32)
    return [for_bytes(low, 4), for_bytes(high, 1), _scales_and_minimums(blocks)], field(blocks, 0, 4)


def _split_q6_k(blocks: torch.Tensor) -> Fields:
    """nibbles | top two bits | 16 signed 8-bit scales | d"""
    low, high = unpack(blocks[:, :128], 4, run=64), unpack(blocks[:, 128:192], 2, run=32)
    return [for_bytes(low, 4), for_bytes(high, 2), little_endian(blocks[:, 192:208] ^ 128, 2)], field(blocks, 208)


@triton.jit
def _affine(pairs: Words, sub_scales: tl.tensor, block: tl.tensor) -> Decoded:
    scale = half_float(block) * small_integer(sub_scales, 0, 8, 0)
    minimum = half_float(block >> 16) * small_integer(sub_scales, 8, 8, 0)
    return pairs, (scale,), (minimum * -1.0,)  # Triton's negation is a subtraction, which loses the sign of zero


@triton.jit
def _two_scales(sub_scales: tl.tensor, block: tl.tensor, CENTRE: tl.constexpr) -> Words:
    d = half_float(block)
    return d * small_integer(sub_scales, 0, 8, CENTRE), d * small_integer(sub_scales, 8, 8, CENTRE)


@triton.jit
def _decode_q2_k(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    d, minus_dmin = half_float(block), half_float(block >> 16) * -1.0
    scales = d * small_integer(words[2], 0, 4, 0), d * small_integer(words[2], 8, 4, 0)
    offsets = minus_dmin * small_integer(words[2], 4, 4, 0), minus_dmin * small_integer(words[2], 12, 4, 0)
    return narrow_pairs(words, 2, 2, HALVES), scales, offsets


@triton.jit
def _decode_q3_k(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return two_plane_pairs(words, 2, 1, 4, HALVES), _two_scales(words[3], block, 32), ()


@triton.jit
def _decode_q4_k(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return _affine(narrow_pairs(words, 4, 8, HALVES), words[4], block)


@triton.jit
def _decode_q5_k(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return _affine(two_plane_pairs(words, 4, 1, 16, HALVES), words[5], block)


@triton.jit
def _decode_q6_k(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return two_plane_pairs(words, 4, 2, 32, HALVES), _two_scales(words[6], block, 128), ()


FORMATS = (
    Format("Q2_K", 10, 256, 84, (64, 16), _split_q2_k, _decode_q2_k, block_bits=32, centre=2),
    Format("Q3_K", 11, 256, 110, (64, 32, 16), _split_q3_k, _decode_q3_k, block_bits=16),
    Format("Q4_K", 12, 256, 144, (128, 16), _split_q4_k, _decode_q4_k, block_bits=32, centre=8),
    Format("Q5_K", 13, 256, 176, (128, 32, 16), _split_q5_k, _decode_q5_k, block_bits=32, centre=16),
    Format("Q6_K", 14, 256, 210, (128, 64, 16), _split_q6_k, _decode_q6_k, block_bits=16),
)
