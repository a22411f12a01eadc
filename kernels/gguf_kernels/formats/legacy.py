"""Q4_0 to Q8_0: blocks of 32 integers with an fp16 scale, and in the _1 types an fp16 offset."""

import torch
import triton
import triton.language as tl

from gguf_kernels.formats.bits import field, for_bytes, for_pairs, little_endian, unpack
from gguf_kernels.formats.codes import Decoded, Words, byte_pairs, half_float, narrow_pairs, two_plane_pairs
from gguf_kernels.formats.format import Fields, Format


def _split_four_bits(blocks: torch.Tensor) -> Fields:
    """scale (and offset) | 16 bytes, whose low nibbles are the first 16 columns"""
    scales = field(blocks, 0, blocks.shape[1] - 16)
    return [for_pairs(unpack(blocks[:, -16:], 4, run=16), 4), scales[:, None]], None


def _split_five_bits(blocks: torch.Tensor) -> Fields:
    """scale (and offset) | 32 fifth bits | nibbles as in Q4_0"""
    scales = field(blocks, 0, blocks.shape[1] - 20)
    low, high = unpack(blocks[:, -16:], 4, run=16), unpack(blocks[:, -20:-16], 1)
    return [for_bytes(low, 4), for_bytes(high, 1), scales[:, None]], None


def _split_q8_0(blocks: torch.Tensor) -> Fields:
    """scale | 32 signed bytes"""
    words = little_endian(blocks[:, None, 2:] ^ 128, 4)
    return [words[..., :4], words[..., 4:], field(blocks, 0)[:, None]], None


@triton.jit
def _decode_q4_0(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return narrow_pairs(words, 4, 8, HALVES), (half_float(words[4]),), ()


@triton.jit
def _decode_q4_1(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return narrow_pairs(words, 4, 8, HALVES), (half_float(words[4]),), (half_float(words[4] >> 16),)


@triton.jit
def _decode_q5_0(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return two_plane_pairs(words, 4, 1, 16, HALVES), (half_float(words[5]),), ()


@triton.jit
def _decode_q5_1(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return two_plane_pairs(words, 4, 1, 16, HALVES), (half_float(words[5]),), (half_float(words[5] >> 16),)


@triton.jit
def _decode_q8_0(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    pairs: Words = ()
    for index in tl.static_range(8):
        pairs += byte_pairs(words[index], 128, HALVES)
    return pairs, (half_float(words[8]),), ()


FORMATS = (
    Format("Q4_0", 2, 32, 18, (128, 16), _split_four_bits, _decode_q4_0),
    Format("Q4_1", 3, 32, 20, (128, 32), _split_four_bits, _decode_q4_1, centre=8),
    Format("Q5_0", 6, 32, 22, (128, 32, 16), _split_five_bits, _decode_q5_0),
    Format("Q5_1", 7, 32, 24, (128, 32, 32), _split_five_bits, _decode_q5_1, centre=16),
    Format("Q8_0", 8, 32, 34, (128, 128, 16), _split_q8_0, _decode_q8_0),
)
