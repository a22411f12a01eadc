"""The inverses of what llama.cpp's converter does to a checkpoint's tensors."""

from typing import Any

from gguf_core.table import HeadCycle, RowOrder


def unpermute_rotary(head_size: int) -> RowOrder:
    """The file interleaves the two halves of each query and key head; the checkpoint does not."""

    def order(rows: int) -> list[int]:
        return [
            row
            for head in range(0, rows, head_size)
            for half in (0, 1)
            for row in range(head + half, head + head_size, 2)
        ]

    return order


def regroup_heads(cycle: HeadCycle, first_row: int = 0) -> RowOrder:
    """From `first_row` on, bring the heads that the file deals out over the groups back together."""

    def order(rows: int) -> list[int]:
        turn = cycle.groups * cycle.width
        return [
            *range(first_row),
            *(
                row
                for group in range(cycle.groups)
                for head in range(first_row + group * cycle.width, rows, turn)
                for row in range(head, head + cycle.width)
            ),
        ]

    return order


def minus_one(weight: Any) -> Any:
    """These norms multiply by one plus their weight, and the file has the one already added."""
    return weight - 1


def log_of_negative(decay: Any) -> Any:
    """The file holds -exp(A_log)."""
    return (-decay).log()


def as_depthwise_filter(taps: Any) -> Any:
    """The file drops the axis of a convolution's one input channel."""
    return taps.unsqueeze(1)


def flattened(values: Any) -> Any:
    return values.flatten()


def transposed(matrix: Any) -> Any:
    """For checkpoints that have a row for each input."""
    return matrix.mT


def joined(*parts: Any, axis: int = 0) -> Any:
    """`torch.cat`, since torch is not imported here."""
    shape, sizes = list(parts[0].shape), [part.shape[axis] for part in parts]
    shape[axis] = sum(sizes)
    whole = parts[0].new_empty(shape)
    for target, part in zip(whole.split(sizes, axis), parts, strict=True):
        target.copy_(part)
    return whole
