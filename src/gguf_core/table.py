"""The terms in which a model family is described."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from gguf_core.hyperparameters import Hyperparameters

Config = dict[str, Any]
RowOrder = Callable[[int], Sequence[int]]
"""Given the number of rows, the file's row for each of the checkpoint's."""
Transform = Callable[..., Any]
"""From float32 torch tensors of the file to the checkpoint's."""


class HeadCycle(NamedTuple):
    """Heads of `width` that the file deals out over `groups`, where the checkpoint keeps each
    group together: the file's head j is the checkpoint's (j % groups) * per_group + j // groups."""

    groups: int
    width: int


class Saved(NamedTuple):
    """A checkpoint's tensor that is made of several of the file's, or is laid out otherwise than its layer.

    Its parts are the tensors that name it, in the table's order. A quantized layer holds the parts as they are.
    """

    checkpoint: str
    arrange: Transform | None = None
    """From the parts to the checkpoint's tensor. Without it, their rows follow one another."""
    groups: int = 1
    """Without `arrange`: the rows come in this many groups, each with its share of every part."""


@dataclass(frozen=True)
class Tensor:
    """A tensor that the file must hold, and how it becomes the checkpoint's."""

    gguf: str
    checkpoint: str
    """Stacked experts go by one expert's name without its number: `mlp.experts.up_proj.weight`."""
    shape: tuple[int, ...]
    """As the converter writes it. The file may lack leading dimensions of one."""
    rows: RowOrder | None = None
    """Reorders a matrix's rows or a vector's entries, which is exact on quantized bytes."""
    columns: HeadCycle | None = None
    """The order of the columns. Quantized weights keep it, and the kernel reorders their input."""
    values: Transform | None = None
    """Applied last, to the float32 torch tensor and those of `companions`. Implies `dense`."""
    companions: tuple[str, ...] = ()
    """Further tensors of this shape that go into the same checkpoint tensor."""
    dense: bool = False
    """Dequantize at load, because vLLM reads this weight itself."""
    saved: Saved | None = None
    """Then `checkpoint` only names the part."""
    replicated: bool = False
    """Every tensor-parallel rank holds this part of a saved tensor whole."""
    replaces: tuple[str, ...] = ()
    """An older file holds this tensor in place of those. A newer one lacks it."""

    def within(self, gguf: str, checkpoint: str) -> "Tensor":
        return replace(
            self,
            gguf=gguf + self.gguf,
            checkpoint=checkpoint + self.checkpoint,
            companions=tuple(gguf + name for name in self.companions),
            saved=self.saved and self.saved._replace(checkpoint=checkpoint + self.saved.checkpoint),
            replaces=tuple(gguf + name for name in self.replaces),
        )


@dataclass(frozen=True)
class Fused:
    """A tensor that a file may hold in place of `parts`, with their rows one after another."""

    gguf: str
    parts: tuple[str, ...]

    def within(self, gguf: str, checkpoint: str) -> "Fused":
        return Fused(gguf + self.gguf, tuple(gguf + part for part in self.parts))


@dataclass(frozen=True)
class Unused:
    """Tensors that are known to be unneeded: one name, or all that start with `gguf` if it ends
    in a dot."""

    gguf: str

    def within(self, gguf: str, checkpoint: str) -> "Unused":
        return Unused(gguf + self.gguf)

    def covers(self, name: str) -> bool:
        return name.startswith(self.gguf) if self.gguf.endswith(".") else name == self.gguf


Entry = Tensor | Fused | Unused


def within(gguf: str, checkpoint: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries with these prefixes to their names in the file and in the checkpoint."""
    return (entry.within(gguf, checkpoint) for entry in entries)


class Parser(NamedTuple):
    """One of vLLM's parsers of replies. It fits a model whose chat template contains `marker`."""

    kind: Literal["reasoning", "tool-call"]
    name: str
    marker: str


@dataclass(frozen=True)
class Family:
    """One value of `general.architecture`."""

    architecture: str
    config: Callable[[Hyperparameters], Config]
    """The checkpoint's config.json."""
    table: Callable[[Config], Iterable[Entry]]
    """Every tensor of a model with that config."""
    parsers: Sequence[Parser] = ()
    """Of each kind, the first that fits is suggested in the log."""
    state_bytes: Callable[[Config], int] = lambda config: 0
    """The recurrent state that one sequence holds, however short it is."""
    drafts_for: str | None = None
    """Set if this is no model by itself, but the drafter of that architecture."""

    def parser_flags(self, template: str) -> str:
        """The flags of `vllm serve` that turn replies in this template's style into reasoning and tool calls."""
        names = {parser.kind: parser.name for parser in reversed(self.parsers) if parser.marker in template}
        flags = [f"--{kind}-parser {name}" for kind, name in sorted(names.items())]
        return " ".join([*flags, "--enable-auto-tool-choice"] if "tool-call" in names else flags)
