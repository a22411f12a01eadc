"""Reading one step of a slab: 128 columns of some rows, as exact float32 or as the operand of a matmul.

In a tensor-core operand, four threads share a row and take turns at its columns, two at a time. Each would decode
every scale, and a quarter of every codebook entry. So a step's columns are permuted until each thread has one whole
group: position `8 * p + 2 * g + e` holds column `32 * g + 2 * p + e`. Activations get the same *operand order*.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gguf_kernels.formats import Format
from gguf_kernels.formats.codes import Decoded, Words
from gguf_kernels.layout import Layout, Slab
from gguf_kernels.primitives import Halves, constant_pair, fma_pairs, from_pair, low_float, stream_words, to_pair

SLAB_ARGUMENTS = ["first_line", "tile_lines", "groups", "block_shift", "block_phase"]
"""The kernel arguments that `slab_arguments` fills. Specializing on them would only multiply the variants."""


def slab_arguments(slab: Slab) -> tuple[int, ...]:
    """Offsets count cache lines of 32 words, so that they fit 32 bits and the compiler sees their alignment."""
    return slab.start // 32, slab.tile_words // 32, slab.groups, slab.block_shift, slab.block_phase


@dataclass(frozen=True, repr=False)
class Reader:
    """All that is compiled into the code that reads a slab."""

    format: Format
    ragged: bool
    block_per_group: bool
    halves: Halves

    @staticmethod
    def of(slab: Slab, halves: Halves) -> "Reader":
        return Reader(slab.format, slab.ragged, slab.block_per_group, halves)

    def __repr__(self) -> str:
        return f"{self.format}_{self.halves}{'_ragged' * self.ragged}{'_cut' * self.block_per_group}"

    @property
    def cache_key(self) -> str:
        return f"{self}-{self.format.cache_key}"


def heads_of(layout: Layout | None) -> tuple[int, int, int]:
    """The interleave as `input_column` takes it: groups, heads in a group, columns in a head."""
    if layout is None or layout.interleave is None:
        return 1, 1, 1
    groups, width = layout.interleave
    return groups, layout.width // width // groups, width


@triton.jit
def input_column(column: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """The column of the input that a held column multiplies."""
    if HEADS[0] > 1:
        head = column // HEADS[2]
        column += (head % HEADS[0] * HEADS[1] + head // HEADS[0] - head) * HEADS[2]
    return column


@triton.constexpr_function
def words_before(entry: "Format", plane: int | None = None) -> int:
    """Words that one group of a tile has in the planes before `plane`, or in all."""
    return 2 * sum(entry.planes[:plane])


@triton.constexpr_function
def _plane_bits(entry: "Format", plane: int) -> int:
    return entry.planes[plane]


@triton.constexpr_function
def _plane_count(entry: "Format") -> int:
    return len(entry.planes)


@triton.jit
def _load_field(
    start: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    HALVES: tl.constexpr,
    SPAN: tl.constexpr,
) -> Words:
    """The words that hold a field, from a plane of `width` groups."""
    COUNT: tl.constexpr = (BITS + 31) // 32
    start += ((row & 64 - SPAN + 7) * BITS // 32 // COUNT * width + group) * COUNT
    for bit in tl.static_range(5, 2, -1):  # a thread's rows differ in these bits: added last, they become immediates
        if 1 << bit < SPAN:
            start += (row >> bit & 1) * (width * (BITS << bit >> 5))
    return stream_words(start, COUNT, HALVES)


@triton.jit
def load_step(
    tile: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    columns: Words,
    READER: tl.constexpr,
    SPAN: tl.constexpr = 64,
) -> Words:
    """Each plane's words, then the block field's, for each `row` of a tile (modulo 64) and `group` of a step.

    `columns` is the slab's groups, block shift and block phase. Groups past the last repeat it, so the caller need
    only zero their activations. A thread's rows lie within `SPAN` neighbours.
    """
    FORMAT: tl.constexpr = READER.format
    HALVES: tl.constexpr = READER.halves
    groups, block_shift, block_phase = columns
    width = tl.minimum(groups - 4 * step, 4) if READER.ragged else 4
    if READER.ragged:
        group = tl.minimum(group, width - 1)
    start = tile + step * (4 * words_before(FORMAT))
    words: Words = ()
    for plane in tl.static_range(_plane_count(FORMAT)):
        plane_start = start + width * words_before(FORMAT, plane)
        words += _load_field(plane_start, row, group, width, _plane_bits(FORMAT, plane), HALVES, SPAN)
    if FORMAT.block_bits > 0:
        first = 4 * step + block_phase
        block = (first + group if READER.block_per_group else first) >> block_shift
        fields = tile + (groups * words_before(FORMAT) + block * (2 * FORMAT.block_bits))
        words += _load_field(fields, row, 0, 1, FORMAT.block_bits, HALVES, SPAN)
    return words


@triton.constexpr_function
def _word_bits(entry: "Format", word: int) -> int:
    """How many bits of the `word` that `load_step` returns belong to one row."""
    widths = [min(bits, 32) for bits in entry.planes for _ in range(max(1, bits // 32))]
    return (*widths, entry.block_bits)[word]


@triton.jit
def _own_field(word: tl.tensor, row: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return word >> (row % (32 // BITS) * BITS).to(tl.uint32) if BITS < 32 else word


@triton.jit
def _decode(words: Words, row: tl.tensor, table: tl.tensor, READER: tl.constexpr) -> Decoded:
    """Shifting a shared word waits until here, so that `load_step` need not wait for its loads."""
    FORMAT: tl.constexpr = READER.format
    HALVES: tl.constexpr = READER.halves
    fields: Words = ()
    for index in tl.static_range(len(words)):
        fields += (_own_field(words[index], row, _word_bits(FORMAT, index)),)
    return FORMAT.decode(fields, fields[len(words) - 1], table, HALVES)


@triton.jit
def _stacked(parts: Words, LEVELS: tl.constexpr) -> tl.tensor:
    """`2 ** LEVELS` matrices along a new last axis. This only renames registers."""
    for _ in tl.static_range(LEVELS):
        joined: Words = ()
        for index in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    return parts[0].reshape(parts[0].shape[0], parts[0].shape[1], 1 << LEVELS)


@triton.jit
def exact_weights(words: Words, row: tl.tensor, table: tl.tensor, READER: tl.constexpr) -> tl.tensor:
    """[rows, 128] in float32 and column order, bit for bit as ggml computes them."""
    FORMAT: tl.constexpr = READER.format
    tl.static_assert(not READER.halves.bf16, "only fp16 pairs hold codes at their own size")
    values: Words = ()
    if FORMAT.is_float:
        values = FORMAT.decode(words)
    else:
        pairs, scales, offsets = _decode(words, row, table, READER)
        for column in tl.static_range(32):
            code = low_float(pairs[column // 2] >> column % 2 * 16, False)
            if FORMAT.centre > 0:
                value = (code + FORMAT.centre) * scales[column * len(scales) // 32] + offsets[
                    column * len(scales) // 32
                ]
            else:
                value = code * scales[column * len(scales) // 32]
            values += (value,)
    return _stacked(values, 5).reshape(row.shape[0], 128)


@triton.jit
def _weight_pairs(words: Words, row: tl.tensor, table: tl.tensor, READER: tl.constexpr) -> Words:
    FORMAT: tl.constexpr = READER.format
    HALVES: tl.constexpr = READER.halves
    weights: Words = ()
    if FORMAT.is_float:
        values = FORMAT.decode(words)
        for index in tl.static_range(16):
            weights += (to_pair(values[2 * index], values[2 * index + 1], HALVES),)
    else:
        pairs, scales, offsets = _decode(words, row, table, READER)
        for part in tl.static_range(len(scales)):
            factor = scales[part] * (1 / HALVES.unit)
            factor = to_pair(factor, factor, HALVES)
            if FORMAT.centre > 0:
                addend = offsets[part] + FORMAT.centre * scales[part]
                addend = to_pair(addend, addend, HALVES)
            else:
                addend = constant_pair(HALVES, -0.0)
            for index in tl.static_range(part * 16 // len(scales), (part + 1) * 16 // len(scales)):
                weights += (fma_pairs(pairs[index], factor, addend, HALVES),)
    return weights


@triton.jit
def operand_weights(
    words: Words, row: tl.tensor, table: tl.tensor, READER: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The first or the second half of a step, [rows, 64], in 16-bit floats and operand order."""
    HALVES: tl.constexpr = READER.halves
    pairs = _stacked(_weight_pairs(words, row, table, READER)[8 * HALF : 8 * HALF + 8], 3).permute(0, 2, 1)
    return from_pair(pairs, HALVES).reshape(pairs.shape[0], 64)


@triton.jit
def column_at(position: tl.tensor) -> tl.tensor:
    """The column of a step that lies at `position` in operand order."""
    return position // 2 % 4 * 32 + position // 8 * 2 + position % 2
