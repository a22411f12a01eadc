"""What the methods of all quantized layers share: one rank's matrix, and how it is filled."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from gguf_core.engine.reading import packed_rows
from gguf_core.errors import refusal
from gguf_core.plan import Weight
from gguf_core.slicing import Piece, cut_columns
from gguf_kernels import Experts, Interleave, Layout, PackedWeight, Segment, allocate


@dataclass
class KernelUses:
    """The arguments of `gguf_kernels.warm_up`."""

    dense: list[tuple[PackedWeight, bool]] = field(default_factory=list)
    embeddings: list[PackedWeight] = field(default_factory=list)
    experts: list[tuple[Experts, int]] = field(default_factory=list)
    feed_forwards: list[tuple[PackedWeight, PackedWeight, str]] = field(default_factory=list)


class PackedMethod(abc.ABC):
    """A layer's method that knows its weights from the start, and so loads them itself."""

    weights: Sequence[Weight]

    @abc.abstractmethod
    def load(self, layer: torch.nn.Module) -> Iterator[torch.nn.Parameter]:
        """Fill the layer's parameters from the file, and yield each one that was filled."""

    @abc.abstractmethod
    def declare_kernels(self, layer: torch.nn.Module, uses: KernelUses) -> None:
        """Add the kernel calls that this layer will make."""


class PackedMatrix:
    """This rank's rows and columns of one or more stacked weights."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        inputs: range,
        dtype: torch.dtype,
        experts: int = 1,
        padding: int = 0,
    ) -> None:
        """`padding` rows, which stay unwritten, follow the last piece."""
        self.pieces, self.device = pieces, torch.get_default_device()
        segments = [Segment(piece.weight.source.type.id, len(piece.rows)) for piece in pieces]
        segments[-1] = Segment(segments[-1].type, segments[-1].rows + padding)
        runs, cycle = cut_columns(pieces[0].weight, inputs)
        self.layout = Layout(
            segments=tuple(segments),
            columns=runs,
            dtype=dtype,
            interleave=Interleave(cycle.groups, cycle.width) if cycle else None,
            experts=experts,
        )

    def allocate(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(allocate(self.layout, self.device), requires_grad=False)

    def on(self, parameter: torch.Tensor) -> PackedWeight:
        """Built for each call, because offloading replaces a parameter's storage."""
        return PackedWeight(parameter, self.layout)

    def fill(self, parameter: torch.Tensor, experts: range | None = None) -> None:
        """Pack the pieces. Of stacked weights, pack only `experts`."""
        # The format depends on the device that computes, and an offloaded parameter may wait on another.
        # After a deep sleep, the padding holds anything.
        packed, row = self.on(parameter.data.to(self.device).zero_()), 0
        held = slice(None) if experts is None else slice(experts.start, experts.stop, experts.step)
        for weight, rows in (piece for piece in self.pieces if piece.rows):
            packed.write(packed_rows(weight, rows)[held], row=row, scale=weight.scales[held] if weight.scales else 1.0)
            row += len(rows)
        parameter.data.copy_(packed.data)


def require_shape(weights: Sequence[Weight], shape: tuple[int, ...]) -> None:
    """Refuse a layer that an overridden config has given another shape than its weights have."""
    *stack, _, columns = weights[0].entry.shape
    stacked = (*stack, sum(weight.row_count for weight in weights), columns)
    if stacked != shape:
        names = " + ".join(repr(weight.entry.gguf) for weight in weights)
        raise config_mismatch(weights[0], f"{names} has the shape {stacked}, not {shape}")


def config_mismatch(weight: Weight, cause: str) -> Exception:
    remedy = "Check --hf-config-path and --hf-overrides against this file"
    return refusal(weight.source.path, f"the model's config does not fit: {cause}", remedy)
