"""Moving bits with torch: out of a file's blocks, and into the words that `decode` reads."""

from collections.abc import Sequence

import torch

from gguf_kernels.formats.format import GROUP


def little_endian(data: torch.Tensor, size: int) -> torch.Tensor:
    """Each `size` bytes of the last axis as one int32."""
    return place(data.unflatten(-1, (-1, size)), range(0, 8 * size, 8))


def field(blocks: torch.Tensor, start: int, size: int = 2) -> torch.Tensor:
    """One number from each block."""
    return little_endian(blocks[:, start : start + size], size)[:, 0]


def unpack(data: torch.Tensor, bits: int, run: int = 1) -> torch.Tensor:
    """Codes of `bits` bits, where each `run` bytes give their lowest codes first, then their next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(-1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(-3)


def place(values: torch.Tensor, positions: Sequence[int]) -> torch.Tensor:
    """One word from the last axis, each value shifted to its position."""
    shifts = torch.tensor(positions, dtype=torch.int32, device=values.device)
    return (values.int() << shifts).sum(-1, dtype=torch.int32)


def spread(codes: torch.Tensor, bits: int, lanes: int) -> torch.Tensor:
    """A block's codes as [blocks, groups, words]. Columns are dealt in turn to the `lanes` equal parts of a word."""
    per_word = 32 // bits
    positions = [column % lanes * (32 // lanes) + column // lanes * bits for column in range(per_word)]
    return place(codes.unflatten(-1, (-1, GROUP // per_word, per_word)), positions)


def for_pairs(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The words that `narrow_pairs` reads."""
    return spread(codes, bits, lanes=2)


def for_bytes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The words that `two_plane_pairs` reads."""
    return spread(codes, bits, lanes=4)


def side_by_side(values: torch.Tensor, bits: int, count: int = 2) -> torch.Tensor:
    """Each `count` neighbours of the last axis as one field."""
    return place(values.unflatten(-1, (-1, count)), range(0, count * bits, bits))
