"""Which rows and columns of a layer's weights one tensor-parallel rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

from gguf_core.errors import GGUFError, refusal
from gguf_core.plan import Weight
from gguf_core.table import HeadCycle

_COLUMN_STEP = 32  # the kernels can cut a block at any multiple of this


class Piece(NamedTuple):
    """Rows of a weight, numbered as in the checkpoint."""

    weight: Weight
    rows: range


def share(total: int, held: int, rank: int, ranks: int) -> range:
    """This rank's `held` out of `total`. Neighbours hold the same where there is too little."""
    start = rank * (total // held) // ranks * held
    return range(start, start + held)


def expert_share(down: Weight, rank: int, ranks: int) -> range:
    """This rank's part of each expert's inner width. Only our kernels see it, so the parts need not be equal."""
    total = down.entry.shape[-1]
    steps = -(-total // _COLUMN_STEP)
    if steps < ranks:
        raise _unsplittable(down, ranks)
    return range(rank * steps // ranks * _COLUMN_STEP, min((rank + 1) * steps // ranks * _COLUMN_STEP, total))


def output_rows(totals: Sequence[int], held: Sequence[int], rank: int, ranks: int) -> list[range]:
    """This rank's rows of a layer with several outputs, each of which is split by itself."""
    runs, offset = [], 0
    for total, size in zip(totals, held, strict=True):
        rows = share(total, size, rank, ranks)
        runs.append(range(offset + rows.start, offset + rows.stop))
        offset += total
    return runs


def cut_rows(weights: Sequence[Weight], runs: Sequence[range]) -> list[Piece]:
    """Locate runs of a layer's rows in the weights that are stacked to make it."""
    pieces = []
    for run in runs:
        offset = 0
        for weight in weights:
            if rows := range(max(run.start - offset, 0), min(run.stop - offset, weight.row_count)):
                pieces.append(Piece(weight, rows))
            offset += weight.row_count
    return pieces


def cut_columns(weight: Weight, inputs: range) -> tuple[tuple[range, ...], HeadCycle | None]:
    """The runs of the file's columns that multiply `inputs`, and the order that they are in."""
    total, cycle = weight.entry.shape[-1], weight.entry.columns
    if len(inputs) == total:
        return (inputs,), cycle
    runs: tuple[range, ...] = (inputs,)
    whole_groups = True
    if cycle is not None:
        turn = cycle.groups * cycle.width
        start, stop = inputs.start * turn // total, inputs.stop * turn // total
        runs = tuple(range(offset + start, offset + stop) for offset in range(0, total, turn))
        whole_groups = cycle.groups % (total // len(inputs)) == 0
        cycle = HeadCycle((stop - start) // cycle.width, cycle.width)
    if not whole_groups or (len(runs[0]) % _COLUMN_STEP and not weight.source.type.is_float):
        raise _unsplittable(weight, total // len(inputs))
    return runs, cycle


def _unsplittable(weight: Weight, ranks: int) -> GGUFError:
    cause = f"the {weight.entry.shape[-1]} columns of {weight.source.name!r} cannot be split over {ranks} ranks"
    remedy = "Lower --tensor-parallel-size, or for experts add --enable-expert-parallel"
    return refusal(weight.source.path, cause, remedy)
