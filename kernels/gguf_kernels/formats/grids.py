"""IQ1, IQ2 and IQ3: an index names eight (IQ3: four) magnitudes in a codebook, and signs are stored apart.

A codebook entry is one word. IQ3's holds its four magnitudes as bytes. IQ1 and IQ2 have only three levels, so theirs
holds eight level numbers as nibbles, which keeps the largest table at 8 KiB.
"""

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from gguf import quants

from gguf_kernels.formats.bits import field, little_endian, place, side_by_side, unpack
from gguf_kernels.formats.codes import (
    SIGN_POSITIONS,
    Decoded,
    Words,
    byte_pairs,
    half_float,
    small_integer,
    with_signs,
)
from gguf_kernels.formats.format import Fields, Format
from gguf_kernels.primitives import and_xor, look_up, pick_bytes


def _biased(levels: list[int]) -> tl.constexpr:
    return tl.constexpr(int.from_bytes(bytes(128 + level for level in levels), "little"))


IQ2_PLUS = _biased([int(level) for level in quants.IQ2_XXS.grid_map])
IQ2_MINUS = _biased([-int(level) for level in quants.IQ2_XXS.grid_map])
# IQ1 adds or subtracts 1/8. Its levels are kept eight times too large, as integers.
IQ1_PLUS = _biased([8 * int(level) + 1 for level in quants.IQ1_S.grid_map])
IQ1_MINUS = _biased([8 * int(level) - 1 for level in quants.IQ1_S.grid_map])


def _codebook(name: str) -> np.ndarray:
    quant = getattr(quants, name)
    quant.init_grid()
    grid = quant.grid.reshape(quant.grid_shape)
    if grid.shape[1] == 4:
        return grid.astype(np.uint8).view(np.int32)[:, 0]
    return (np.searchsorted(quant.grid_map, grid) << np.arange(0, 32, 4)).sum(1).astype(np.int32)


def _seven_signs(signs: torch.Tensor, spare: torch.Tensor, positions: tuple[int, ...]) -> torch.Tensor:
    """Four 7-bit sign fields for each group. Each eighth sign is their parity, so four `spare` bits take its place."""
    shifts = torch.arange(8, device=signs.device)
    eighth = spare[..., None] >> shifts[:4] & 1
    return place(((signs & 127 | eighth << 7)[..., None] >> shifts & 1).flatten(-2), positions)


def _signs_under_scale(words: torch.Tensor, positions: tuple[int, ...]) -> torch.Tensor:
    sevens = words[..., None] >> torch.arange(0, 28, 7, device=words.device)
    return _seven_signs(sevens, words >> 28, positions)


NIBBLE_POSITIONS = tuple(column // 8 + column % 8 * 4 for column in range(32))
"""Where `_iq2_pairs` expects each column's sign."""


def _split_iq2_xxs(blocks: torch.Tensor) -> Fields:
    """d | 8 x (four 8-bit indices | four 7-bit sign fields, 4-bit scale)"""
    indices, rest = little_endian(blocks[:, 2:], 4).unflatten(1, (8, 2)).unbind(2)
    return [torch.stack([indices, _signs_under_scale(rest, NIBBLE_POSITIONS)], 2)], field(blocks, 0)


def _split_iq2_xs(blocks: torch.Tensor) -> Fields:
    """d | 32 x (9-bit index, 7 signs) | 4-bit scales"""
    entries = little_endian(blocks[:, 2:66], 2)
    ninth_bits = side_by_side(entries >> 8 & 1, 1, count=4)
    signs = _seven_signs(entries.unflatten(1, (8, 4)) >> 9, ninth_bits, NIBBLE_POSITIONS)
    indices = side_by_side(entries & 255, 8, count=4)
    return [torch.stack([indices, signs], 2), blocks[:, 66:].int()], field(blocks, 0)


def _split_iq2_s(blocks: torch.Tensor) -> Fields:
    """d | low index bytes | signs | top two index bits | 4-bit scales"""
    signs = place(unpack(blocks[:, 34:66], 1).unflatten(1, (8, 32)), NIBBLE_POSITIONS)
    words = torch.stack([little_endian(blocks[:, 2:34], 4), signs], 2)
    return [words, blocks[:, 74:].int() | blocks[:, 66:74].int() << 8], field(blocks, 0)


def _split_iq3_xxs(blocks: torch.Tensor) -> Fields:
    """d | 8-bit indices | 8 x (four 7-bit sign fields, 4-bit scale)"""
    signs = _signs_under_scale(little_endian(blocks[:, 66:], 4), SIGN_POSITIONS)
    return [little_endian(blocks[:, 2:66], 4).unflatten(1, (8, 2)), signs], field(blocks, 0)


def _split_iq3_s(blocks: torch.Tensor) -> Fields:
    """d | low index bytes | ninth index bits | signs | 4-bit scales"""
    signs = place(unpack(blocks[:, 74:106], 1).unflatten(1, (8, 32)), SIGN_POSITIONS)
    rest = blocks[:, 66:74].int() | unpack(blocks[:, 106:], 4).int() << 8
    return [little_endian(blocks[:, 2:66], 4).unflatten(1, (8, 2)), signs, rest], field(blocks, 0)


def _split_iq1_s(blocks: torch.Tensor) -> Fields:
    """d | low index bytes | 8 x (four times three top index bits, 3-bit scale, sign of the shift)"""
    return [little_endian(blocks[:, 2:34], 4), little_endian(blocks[:, 34:], 2)], field(blocks, 0)


def _split_iq1_m(blocks: torch.Tensor) -> Fields:
    """low index bytes | 32 x (three top index bits, sign of the shift) | 4 x (four 3-bit scales, a nibble of d)"""
    last = little_endian(blocks[:, 48:], 2)
    scales = torch.stack([last & 63, last >> 6 & 63], 2).flatten(1)
    planes = [little_endian(blocks[:, :32], 4), little_endian(blocks[:, 32:48], 2), scales]
    return planes, place(last >> 12, range(0, 16, 4))


@triton.jit
def _entries(low: tl.tensor, high: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Words:
    """Four codebook entries. Their indices have one byte in `low` and one, below 128, in `high`."""
    entries: Words = ()
    for byte in tl.static_range(4):
        entries += (look_up(table, pick_bytes(low, high, 0xCC40 + byte * 0x1111, HALVES), HALVES),)
    return entries


@triton.jit
def _to_bytes(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The four lowest fields of `BITS` bits, one in each byte."""
    TWO: tl.constexpr = (1 << 2 * BITS) - 1
    halves = fields & TWO | (fields >> 2 * BITS & TWO) << 16
    return (halves | halves << 8 - BITS) & ((1 << BITS) - 1) * 0x0101_0101


@triton.jit
def _with_parity(signs: tl.tensor) -> tl.tensor:
    """Put the four eighth signs in the place of the spare bits."""
    folded = signs ^ signs << 16
    folded ^= folded << 8
    return signs ^ (folded ^ folded << 4) & 0xF000_0000


@triton.jit
def _eight_levels(nibbles: tl.tensor, PLUS: tl.constexpr, MINUS: tl.constexpr, HALVES: tl.constexpr) -> Words:
    first, second = pick_bytes(PLUS, MINUS, nibbles, HALVES), pick_bytes(PLUS, MINUS, nibbles >> 16, HALVES)
    return byte_pairs(first, 128, HALVES) + byte_pairs(second, 128, HALVES)


@triton.jit
def _iq2_pairs(entries: Words, signs: tl.tensor, HALVES: tl.constexpr) -> Words:
    pairs: Words = ()
    for index in tl.static_range(4):
        at_bit_two = signs >> 1 if index == 3 else signs << 2 - index
        pairs += _eight_levels(and_xor(at_bit_two, 0x4444_4444, entries[index], HALVES), IQ2_PLUS, IQ2_MINUS, HALVES)
    return pairs


@triton.jit
def _iq3_pairs(entries: Words, signs: tl.tensor, HALVES: tl.constexpr) -> Words:
    pairs: Words = ()
    for index in tl.static_range(8):
        pairs += byte_pairs(entries[index], 0, HALVES)
    return with_signs(pairs, signs, HALVES)


@triton.jit
def _iq1_pairs(entry: tl.tensor, sign: tl.tensor, HALVES: tl.constexpr) -> Words:
    return _eight_levels(entry + (sign & 1) * 0x4444_4444, IQ1_PLUS, IQ1_MINUS, HALVES)


@triton.jit
def _odd_scale(
    block: tl.tensor, word: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    """Every format here scales by `d * (2 * field + 1)` and a power of two."""
    return half_float(block) * (small_integer(word, BIT, BITS, 0) * (2.0 * FACTOR) + FACTOR)


@triton.jit
def _decode_iq2_xxs(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    pairs = _iq2_pairs(_entries(words[0], 0, table, HALVES), _with_parity(words[1]), HALVES)
    return pairs, (_odd_scale(block, words[1], 28, 4, 0.125),), ()


@triton.jit
def _decode_iq2_xs(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    pairs = _iq2_pairs(_entries(words[0], _to_bytes(words[1] >> 28, 1), table, HALVES), _with_parity(words[1]), HALVES)
    return pairs, (_odd_scale(block, words[2], 0, 4, 0.125), _odd_scale(block, words[2], 4, 4, 0.125)), ()


@triton.jit
def _decode_iq2_s(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    pairs = _iq2_pairs(_entries(words[0], _to_bytes(words[2] >> 8, 2), table, HALVES), words[1], HALVES)
    return pairs, (_odd_scale(block, words[2], 0, 4, 0.125), _odd_scale(block, words[2], 4, 4, 0.125)), ()


@triton.jit
def _decode_iq3_xxs(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    entries = _entries(words[0], 0, table, HALVES) + _entries(words[1], 0, table, HALVES)
    return _iq3_pairs(entries, _with_parity(words[2]), HALVES), (_odd_scale(block, words[2], 28, 4, 0.25),), ()


@triton.jit
def _decode_iq3_s(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    entries = _entries(words[0], _to_bytes(words[3], 1), table, HALVES)
    entries += _entries(words[1], _to_bytes(words[3] >> 4, 1), table, HALVES)
    return _iq3_pairs(entries, words[2], HALVES), (_odd_scale(block, words[3], 8, 4, 1.0),), ()


@triton.jit
def _decode_iq1_s(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    entries = _entries(words[0], _to_bytes(words[1], 3), table, HALVES)
    pairs: Words = ()
    for index in tl.static_range(4):
        pairs += _iq1_pairs(entries[index], words[1] >> 15, HALVES)
    return pairs, (_odd_scale(block, words[1], 12, 3, 0.125),), ()


@triton.jit
def _decode_iq1_m(words: Words, block: tl.tensor, table: tl.tensor, HALVES: tl.constexpr) -> Decoded:
    entries = _entries(words[0], _to_bytes(words[1], 4) & 0x0707_0707, table, HALVES)
    pairs: Words = ()
    for index in tl.static_range(4):
        pairs += _iq1_pairs(entries[index], words[1] >> 4 * index + 3, HALVES)
    return pairs, (_odd_scale(block, words[2], 0, 3, 0.125), _odd_scale(block, words[2], 3, 3, 0.125)), ()


FORMATS = tuple(
    Format(name, type_id, 256, block_bytes, planes, split, decode, block_bits=16, table=partial(_codebook, name))
    for name, type_id, block_bytes, planes, split, decode in (
        ("IQ1_S", 19, 50, (32, 16), _split_iq1_s, _decode_iq1_s),
        ("IQ1_M", 29, 56, (32, 16, 8), _split_iq1_m, _decode_iq1_m),
        ("IQ2_XXS", 16, 66, (64,), _split_iq2_xxs, _decode_iq2_xxs),
        ("IQ2_XS", 17, 74, (64, 8), _split_iq2_xs, _decode_iq2_xs),
        ("IQ2_S", 22, 82, (64, 16), _split_iq2_s, _decode_iq2_s),
        ("IQ3_XXS", 18, 98, (64, 32), _split_iq3_xxs, _decode_iq3_xxs),
        ("IQ3_S", 21, 110, (64, 32, 16), _split_iq3_s, _decode_iq3_s),
    )
)
