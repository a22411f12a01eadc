"""TQ1_0, TQ2_0, Q2_0 and Q1_0: weights of -1, 0 or 1 (Q2_0 also 2, Q1_0 never 0) times the block's fp16 scale."""

import torch
import triton
import triton.language as tl

from gguf_kernels.formats.bits import field, for_pairs, place, side_by_side, unpack
from gguf_kernels.formats.codes import SIGN_POSITIONS, Decoded, Words, finish_pair, half_float, narrow_pairs, with_signs
from gguf_kernels.formats.format import Fields, Format
from gguf_kernels.primitives import and_xor, constant_pair, pick_bytes


def _trits(data: torch.Tensor, count: int) -> torch.Tensor:
    """A byte is a fraction of 256 in base 3. All bytes give their first digit, then their second, and so on."""
    return torch.cat([(data.int() * 3**digit & 255) * 3 >> 8 for digit in range(count)], 1)


def _split_tq1_0(blocks: torch.Tensor) -> Fields:
    """32 and 16 bytes of five trits | 4 bytes of four | d. A group gets six bytes of five, and two trits apart."""
    trits = torch.cat([_trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)], 1)
    trits = trits.unflatten(1, (8, 32))
    digits = trits[..., :30].unflatten(2, (3, 5, 2)).unbind(3)
    number = torch.stack([digit * 3 ** (4 - index) for index, digit in enumerate(digits)]).sum(0)
    lanes = side_by_side((number * 256 + 242) // 243, 8)[..., 0]
    return [place(lanes[..., :2], (0, 16)), lanes[..., 2], place(trits[..., 30:], (0, 2))], field(blocks, 52)


def _split_tq2_0(blocks: torch.Tensor) -> Fields:
    """2-bit codes | d"""
    return [for_pairs(unpack(blocks[:, :64], 2, run=32), 2)], field(blocks, 64)


def _split_q2_0(blocks: torch.Tensor) -> Fields:
    """d | 2-bit codes in column order"""
    return [for_pairs(unpack(blocks[:, 2:], 2), 2)], field(blocks, 0)


def _split_q1_0(blocks: torch.Tensor) -> Fields:
    """d | a bit for each column, set where the weight is positive"""
    return [place(unpack(~blocks[:, 2:], 1).unflatten(1, (4, 32)), SIGN_POSITIONS)], field(blocks, 0)


def _scale(blocks: torch.Tensor) -> torch.Tensor:
    return blocks[:, :2].contiguous().view(torch.float16).float()


def _dequantize_q2_0(blocks: torch.Tensor) -> torch.Tensor:
    return (unpack(blocks[:, 2:], 2).float() - 1) * _scale(blocks)


def _dequantize_q1_0(blocks: torch.Tensor) -> torch.Tensor:
    return (unpack(blocks[:, 2:], 1).float() * 2 - 1) * _scale(blocks)


@triton.jit
def _decode_tq1_0(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    pairs: Words = ()
    for lane in tl.static_range(3):
        fractions = pick_bytes(words[lane // 2], 0, 0x4140 + lane % 2 * 0x0202, HALVES)
        for _ in tl.static_range(5):
            fractions *= 3
            pairs += (finish_pair(pick_bytes(fractions, HALVES.magic, 0x5351, HALVES), 0, 1, HALVES),)
            fractions &= 0x00FF_00FF
    last = and_xor((words[2] & 15) * 0x4001, 0x0003_0003, HALVES.magic, HALVES)
    pairs += (finish_pair(last, 0, 1, HALVES),)
    return pairs, (half_float(block),), ()


@triton.jit
def _decode_two_bits(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    return narrow_pairs(words, 2, 1, HALVES), (half_float(block),), ()


@triton.jit
def _decode_q1_0(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    ones: Words = ()
    for _ in tl.static_range(16):
        ones += (tl.cast(constant_pair(HALVES, HALVES.unit), tl.uint32),)
    return with_signs(ones, words[0], HALVES), (half_float(block),), ()


FORMATS = (
    Format("TQ1_0", 34, 256, 54, (32, 16, 4), _split_tq1_0, _decode_tq1_0, block_bits=16),
    Format("TQ2_0", 35, 256, 66, (64,), _split_tq2_0, _decode_two_bits, block_bits=16),
    Format("Q1_0", 41, 128, 18, (32,), _split_q1_0, _decode_q1_0, block_bits=16, dequantize_blocks=_dequantize_q1_0),
    Format("Q2_0", 42, 64, 18, (64,), _split_q2_0, _decode_two_bits, block_bits=16, dequantize_blocks=_dequantize_q2_0),
)
