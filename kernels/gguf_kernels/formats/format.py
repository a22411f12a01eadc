"""What a block format must say about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

GROUP = 32
"""Columns in a group: the weights that one thread decodes at a time."""

Fields = tuple[list[torch.Tensor], torch.Tensor | None]


@dataclass(frozen=True, repr=False, eq=False)
class Format:
    """A ggml type, rearranged into fields that belong to one group each, and at most one field for the whole block.

    `split` takes blocks (uint8, [blocks, block_bytes]) and only moves their bits. It returns an int32 tensor for each
    of `planes`, [blocks, groups] or [blocks, groups, words], and the block's own field, [blocks].

    `decode(words, block, table, HALVES)` is jitted and elementwise. It takes one group's words, in the order of the
    planes, and returns 16 pairs of exact codes, then the float32 scales and the float32 offsets: one for the group,
    or one for each half of it. A weight is `(code + centre) * scale + offset`. Float formats return their 32 values.
    """

    name: str
    type: int
    block_size: int
    block_bytes: int
    planes: tuple[int, ...]
    """Bits for each group in each plane: a power of two from 4 to 128. A narrow field has stray bits above it."""
    split: Callable[[torch.Tensor], Fields]
    decode: Any
    block_bits: int = 0
    centre: int = 0
    """Formats with offsets return centred codes, so that rounding a scale to 16 bits costs less."""
    table: Callable[[], np.ndarray] | None = None
    scaled_by_tensor: bool = False
    """Whether the block field is the float32 scale of the whole tensor, which the file stores apart."""
    dequantize_blocks: Callable[[torch.Tensor], torch.Tensor] | None = None
    """For the CPU, where the `gguf` package lacks the type."""

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    @property
    def block_groups(self) -> int:
        return max(1, self.block_size // GROUP)

    @property
    def cache_key(self) -> str:
        """Triton keys its cache of compiled kernels on this."""
        return f"{self.name}-{self.planes}-{self.block_bits}-{self.centre}-{self.decode.cache_key}"
