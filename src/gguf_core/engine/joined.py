"""A quantized linear layer that the checkpoint has as one matrix, and the file as several parts."""

from typing import Any

import torch

from gguf_core.engine.linear import GGUFLinearMethod
from gguf_core.engine.packed import PackedMatrix, require_shape
from gguf_core.engine.reading import in_groups
from gguf_core.slicing import Piece, share


class JoinedLinearMethod(GGUFLinearMethod):
    """Each part is split over the ranks by itself, and keeps its type.

    Where the checkpoint mixes the parts' rows, the output is reordered, so that each part stays one segment.
    """

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        ranks, saved = layer.tp_size, self.weights[0].entry.saved
        self.sizes = [part.row_count // (1 if part.entry.replicated else ranks) for part in self.weights]
        self.groups = saved.groups // ranks if saved else 1
        repeated = (ranks - 1) * sum(part.row_count for part in self.weights if part.entry.replicated)
        require_shape(self.weights, (sum(output_partition_sizes) * ranks - repeated, input_size))
        pieces = [
            Piece(part, share(part.row_count, size, layer.tp_rank, ranks))
            for part, size in zip(self.weights, self.sizes, strict=True)
        ]
        self.matrix = PackedMatrix(pieces, range(input_size), params_dtype)
        layer.register_parameter("weight", self.matrix.allocate())

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.groups <= 1:
            return super().apply(layer, x, bias)
        output = in_groups(super().apply(layer, x).split(self.sizes, -1), self.groups, -1)
        return output if bias is None else output + bias
