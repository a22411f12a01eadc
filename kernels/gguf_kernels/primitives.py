"""All inline PTX. Each primitive has a portable twin, for ROCm and for Triton's interpreter.

A *pair* is a 32-bit word that holds two 16-bit floats, the even column in its low half.
"""

import struct
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Halves:
    """Which 16-bit float the pairs hold, and how a small integer becomes one without a conversion.

    An integer written into the low bits of `magic` counts in equal steps, so one exact FMA finishes the job.
    fp16 counts from 1,024 in ones. bf16 has only 7 such bits above any power of two, but 8 above zero, where the
    subnormals run on into the first binade. Its largest factor leaves those at 1/64 of their value: the `unit`.
    """

    bf16: bool
    ptx: bool

    def __repr__(self) -> str:
        return f"{'bf16' if self.bf16 else 'fp16'}_{'ptx' if self.ptx else 'portable'}"

    @property
    def magic(self) -> int:
        return 0 if self.bf16 else 0x6400_6400

    @property
    def unit(self) -> float:
        return 1 / 64 if self.bf16 else 1.0

    def pair(self, value: float) -> int:
        packed = struct.pack("<f", value)[2:] if self.bf16 else struct.pack("<e", value)
        return int.from_bytes(packed * 2, "little")


@triton.constexpr_function
def constant_pair(halves: "Halves", value: float) -> int:
    return halves.pair(value)


@triton.constexpr_function
def code_factor(halves: "Halves", bit: int) -> int:
    """The factor of the FMA that finishes a code whose lowest bit is `bit`."""
    return halves.pair(2.0 ** ((127 if halves.bf16 else 0) - bit))


@triton.constexpr_function
def code_addend(halves: "Halves", bit: int, centre: int) -> int:
    """The addend of that FMA, which also subtracts `centre`."""
    return halves.pair(-(centre * halves.unit + (0 if halves.bf16 else 1024 >> bit)))


@triton.jit
def as_word(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.uint32)


@triton.jit
def low_float(pair: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:
        value = (pair << 16).to(tl.float32, bitcast=True)
    else:
        value = pair.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def _half_bits(value: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:  # rounds to even by hand, because the interpreter's conversion does not
        bits = value.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    else:
        bits = value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    return bits


@triton.jit
def to_pair(even: tl.tensor, odd: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """Round two float32 values into a pair."""
    if not HALVES.ptx:
        pair = _half_bits(even, HALVES.bf16) | _half_bits(odd, HALVES.bf16) << 16
    elif HALVES.bf16:
        pair = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [even, odd], tl.uint32, True, 1)
    else:
        pair = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [even, odd], tl.uint32, True, 1)
    return pair


@triton.jit
def from_pair(pair: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """The two floats of each pair, along a new last axis."""
    if HALVES.ptx:
        even, odd = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.uint16, tl.uint16), True, 1
        )
    else:
        even, odd = pair.to(tl.uint16), (pair >> 16).to(tl.uint16)
    return tl.join(even, odd).to(tl.bfloat16 if HALVES.bf16 else tl.float16, bitcast=True)


@triton.jit
def fma_pairs(pair: tl.tensor, factor: tl.tensor, addend: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """`pair * factor + addend`. Packed bf16 has no plain multiply or add before sm_90."""
    factor, addend = as_word(factor), as_word(addend)
    if not HALVES.ptx:
        BF16: tl.constexpr = HALVES.bf16
        even = low_float(pair, BF16) * low_float(factor, BF16) + low_float(addend, BF16)
        odd = low_float(pair >> 16, BF16) * low_float(factor >> 16, BF16) + low_float(addend >> 16, BF16)
        result = to_pair(even, odd, HALVES)
    elif HALVES.bf16:
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [pair, factor, addend], tl.uint32, True, 1
        )
    else:
        result = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [pair, factor, addend], tl.uint32, True, 1
        )
    return result


@triton.jit
def and_xor(bits: tl.tensor, mask: tl.tensor, other: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """`(bits & mask) ^ other` in one instruction; the compiler spends two when both are constants."""
    mask, other = as_word(mask), as_word(other)
    if HALVES.ptx:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [bits, mask, other], tl.uint32, True, 1
        )
    else:
        result = bits & mask ^ other
    return result


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of `low` and `high`, each named by a nibble of `selectors`.

    A nibble with its top bit set gives the byte's sign instead: 0 or 255.
    """
    low, high, selectors = as_word(low), as_word(high), as_word(selectors)
    if HALVES.ptx:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
        )
    else:
        result = as_word(0)
        for place in tl.static_range(4):
            nibble = selectors >> 4 * place
            byte = tl.where(nibble & 4 == 0, low, high) >> (nibble & 3) * 8 & 255
            result |= tl.where(nibble & 8 == 0, byte, (byte >> 7) * 255) << 8 * place
    return result


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """Word `index` of a codebook, which should stay in L1."""
    if HALVES.ptx:
        entry = tl.inline_asm_elementwise(
            "{ .reg .b64 at; mad.wide.u32 at, $2, 4, $1; ld.global.nc.L1::evict_last.b32 $0, [at]; }",
            "=r,l,r",
            [table, index],
            tl.uint32,
            True,
            1,
        )
    else:
        entry = tl.load(table + index).to(tl.uint32)
    return entry


@triton.jit
def stream_words(start: tl.tensor, COUNT: tl.constexpr, HALVES: tl.constexpr) -> tl.tuple:
    """One, two or four neighbouring words in one load, past L1, which is left to the codebooks.

    Marked read-only (`.nc`), the load could cross barriers, and ptxas would sink it to just before its use.
    """
    if not HALVES.ptx:
        words: tl.tuple = ()
        for index in tl.static_range(COUNT):
            words += (tl.load(start + index),)
    elif COUNT == 1:
        word = tl.inline_asm_elementwise(
            "ld.global.L1::no_allocate.b32 $0, [$1];", "=r,l", [start], tl.uint32, False, 1
        )
        words = (word,)
    elif COUNT == 2:
        words = tl.inline_asm_elementwise(
            "ld.global.L1::no_allocate.v2.b32 {$0, $1}, [$2];", "=r,=r,l", [start], (tl.uint32, tl.uint32), False, 1
        )
    else:
        words = tl.inline_asm_elementwise(
            "ld.global.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [start],
            (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
            False,
            1,
        )
    return words


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """In a kernel that started early, wait for the one before, and then let the next one start early too."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Ask for `size` bytes to be brought into L2. Only a hint, and only from sm_90 on, so it needs no twin."""
    tl.inline_asm_elementwise(
        """{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
        setp.gt.and.s32 first, $2, 0, first; @first cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }""",
        "=r,l,r",
        [start, size],
        tl.int32,
        False,
        1,
    )


@triton.jit
def discard(line: tl.tensor, wanted: tl.tensor) -> None:
    """Let L2 drop each `wanted` line of 128 bytes, and not write it to memory. Only a hint, so it needs no twin."""
    tl.inline_asm_elementwise(
        "{ .reg .pred drop; setp.ne.s32 drop, $2, 0; @drop discard.global.L2 [$1], 128; mov.b32 $0, 0; }",
        "=r,l,r",
        [line, wanted.to(tl.int32)],
        tl.int32,
        False,
        1,
    )
