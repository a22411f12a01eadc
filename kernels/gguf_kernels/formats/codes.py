"""The steps that decoders share: from packed words to pairs of exact codes, and to float32 scales."""

from typing import TypeAlias

import triton
import triton.language as tl

from gguf_kernels.primitives import and_xor, code_addend, code_factor, fma_pairs, low_float, pick_bytes

Words: TypeAlias = tl.tuple
Decoded: TypeAlias = tl.tuple
"""Pairs, scales and offsets, as `Format` describes."""


@triton.jit
def half_float(bits: tl.tensor) -> tl.tensor:
    """The fp16 in the low half of a word."""
    return low_float(bits, False)


@triton.jit
def small_integer(word: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr, CENTRE: tl.constexpr) -> tl.tensor:
    """A bit field less `CENTRE`, as a float32."""
    return (word >> BIT & (1 << BITS) - 1).to(tl.float32) - CENTRE


@triton.jit
def finish_pair(codes: tl.tensor, BIT: tl.constexpr, CENTRE: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    """Two codes, which lie in the magic number from `BIT` up, less `CENTRE`."""
    return fma_pairs(codes, code_factor(HALVES, BIT), code_addend(HALVES, BIT, CENTRE), HALVES)


@triton.jit
def narrow_pairs(words: Words, BITS: tl.constexpr, CENTRE: tl.constexpr, HALVES: tl.constexpr) -> Words:
    """Codes of 2 or 4 bits. They are masked where they lie, so a word takes only one shift."""
    pairs: Words = ()
    for index in tl.static_range(BITS):
        for bit in tl.static_range(0, 16, BITS):
            codes = and_xor(words[index] >> bit // 8 * 8, ((1 << BITS) - 1) * 0x1_0001 << bit % 8, HALVES.magic, HALVES)
            pairs += (finish_pair(codes, bit % 8, CENTRE, HALVES),)
    return pairs


@triton.jit
def byte_pairs(word: tl.tensor, CENTRE: tl.constexpr, HALVES: tl.constexpr) -> Words:
    """The four unsigned bytes of a word, less `CENTRE`."""
    first = pick_bytes(word, HALVES.magic, 0x5150, HALVES)
    second = pick_bytes(word, HALVES.magic, 0x5352, HALVES)
    return finish_pair(first, 0, CENTRE, HALVES), finish_pair(second, 0, CENTRE, HALVES)


@triton.jit
def _moved(word: tl.tensor, SOURCE: tl.constexpr, TARGET: tl.constexpr) -> tl.tensor:
    return word >> SOURCE - TARGET if SOURCE > TARGET else word << TARGET - SOURCE


@triton.jit
def two_plane_pairs(
    words: Words, LOW: tl.constexpr, HIGH: tl.constexpr, CENTRE: tl.constexpr, HALVES: tl.constexpr
) -> Words:
    """Codes whose `LOW` bits fill the first `LOW` words, and whose `HIGH` bits fill the next `HIGH` words."""
    pairs: Words = ()
    for quad in tl.static_range(8):
        low = words[quad * LOW // 8] >> quad * LOW % 8 & ((1 << LOW) - 1) * 0x0101_0101
        high = _moved(words[LOW + quad * HIGH // 8], quad * HIGH % 8, LOW)
        pairs += byte_pairs(and_xor(high, ((1 << HIGH) - 1) * 0x0101_0101 << LOW, low, HALVES), CENTRE, HALVES)
    return pairs


@triton.jit
def with_signs(pairs: Words, signs: tl.tensor, HALVES: tl.constexpr) -> Words:
    """Negate column `8 * i + 2 * j + k` where bit `i + 4 * j + 16 * k` of `signs` is set."""
    signed: Words = ()
    for index in tl.static_range(16):
        signed += (and_xor(signs << 15 - index // 4 - index % 4 * 4, 0x8000_8000, pairs[index], HALVES),)
    return signed


SIGN_POSITIONS = tuple(column // 8 + column % 8 // 2 * 4 + column % 2 * 16 for column in range(32))
"""The bit in which `with_signs` expects each column's sign."""
