"""Which part of which tensors a packed weight holds, and where each word of it lies.

On a GPU, neighbouring segments of one type form a *slab*. A slab is 32-bit words, in this order:

    expert > tile of 64 rows > step of 4 groups > plane > row > group > word
                             > block fields: block > row

Rows share a word where a field is narrower than 32 bits. The last step holds only the groups that are left.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from gguf_kernels.formats import FORMATS, GROUP, Format

TILE_ROWS = 64
STEP_GROUPS = 4
WHOLE_ROW = 30
"""The `block_shift` of a field that serves all of a row."""


class Segment(NamedTuple):
    """Rows of one ggml type."""

    type: int
    rows: int


class Interleave(NamedTuple):
    """Columns come in heads of `width`. With R heads to each of `groups`, held head j meets input head
    `j % groups * R + j // groups`."""

    groups: int
    width: int


@dataclass(frozen=True)
class Slab:
    format: Format
    first_row: int
    rows: int
    groups: int
    block_shift: int
    block_phase: int
    """Group g uses block field `(g + block_phase) >> block_shift`."""
    start: int
    """In words, as are all sizes here."""

    @cached_property
    def tiles(self) -> int:
        return -(-self.rows // TILE_ROWS)

    @cached_property
    def steps(self) -> int:
        return -(-self.groups // STEP_GROUPS)

    @property
    def blocks(self) -> int:
        return (self.groups - 1 + self.block_phase >> self.block_shift) + 1

    @cached_property
    def tile_words(self) -> int:
        bits = self.groups * sum(self.format.planes) + self.blocks * self.format.block_bits
        return -(-bits * TILE_ROWS // 1024) * 32  # whole cache lines

    @cached_property
    def expert_words(self) -> int:
        return self.tiles * self.tile_words

    @property
    def ragged(self) -> bool:
        """Whether the last step is short."""
        return self.groups % STEP_GROUPS != 0

    @cached_property
    def block_per_group(self) -> bool:
        """Whether the groups of one step may need different block fields."""
        return self.format.block_bits > 0 and (1 << self.block_shift | self.block_phase) % STEP_GROUPS != 0


_LAYOUTS: dict[str, "Layout"] = {}


@dataclass(frozen=True)
class Layout:
    """Stacked row segments, each of its own type, over the same runs of a file's columns."""

    segments: tuple[Segment, ...]
    columns: tuple[range, ...]
    dtype: torch.dtype
    """What a CPU holds the dense weight in."""
    interleave: Interleave | None = None
    experts: int = 1

    def __post_init__(self) -> None:
        if not self.segments or not self.columns or min(map(len, self.columns)) < 1 or self.experts < 1:
            raise ValueError(f"A packed weight needs rows and columns: {self}")
        for type_id, rows in self.segments:
            if type_id not in FORMATS:
                raise ValueError(f"Unknown ggml type {type_id}. The known ones are {sorted(FORMATS)}")
            if rows < 1:
                raise ValueError(f"A segment needs at least one row: {self}")
            if not FORMATS[type_id].is_float and any(run.start % GROUP or run.stop % GROUP for run in self.columns):
                raise ValueError(f"{FORMATS[type_id]} columns can be cut only at multiples of {GROUP}: {self.columns}")
        if self.interleave and self.width % (self.interleave.groups * self.interleave.width):
            raise ValueError(f"{self.width} columns do not divide into {self.interleave}")
        _LAYOUTS[self.key] = self

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """A name that is the same in every process, since compiled graphs store it."""
        return repr(self)

    @staticmethod
    def named(key: str) -> "Layout":
        return _LAYOUTS[key]

    @cached_property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.segments)

    @cached_property
    def width(self) -> int:
        return sum(map(len, self.columns))

    @cached_property
    def slabs(self) -> tuple[Slab, ...]:
        slabs, first_row, start = [], 0, 0
        for type_id, segments in itertools.groupby(self.segments, key=lambda segment: segment.type):
            rows, entry = sum(segment.rows for segment in segments), FORMATS[type_id]
            slabs.append(Slab(entry, first_row, rows, -(-self.width // GROUP), *self._block_fields(entry), start))
            first_row, start = first_row + rows, start + self.experts * slabs[-1].expert_words
        return tuple(slabs)

    @property
    def packed_bytes(self) -> int:
        return 4 * self.experts * sum(slab.expert_words for slab in self.slabs)

    def input_columns(self) -> torch.Tensor:
        """For each held column, the column of the input that it multiplies."""
        columns = torch.arange(self.width, device="cpu")
        if self.interleave:
            columns = columns.view(self.interleave.groups, -1, self.interleave.width).transpose(0, 1)
        return columns.flatten()

    def _block_fields(self, entry: Format) -> tuple[int, int]:
        if entry.scaled_by_tensor or not entry.block_bits:
            return WHOLE_ROW, 0
        span = entry.block_groups
        for before, after in itertools.pairwise(self.columns):  # no field may reach across a gap
            span = math.gcd(span, before.stop // GROUP, after.start // GROUP)
        return span.bit_length() - 1, self.columns[0].start // GROUP % span
