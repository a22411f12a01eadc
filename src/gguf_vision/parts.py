"""The tensors and transforms that several towers share."""

from collections.abc import Iterable, Iterator
from typing import Any

from gguf_core.extensions import Entry, Tensor


def within(gguf: str, checkpoint: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry.within(gguf, checkpoint) for entry in entries)


def layer_norm(gguf: str, checkpoint: str, size: int, bias: bool = True) -> Iterator[Entry]:
    for kind in ("weight", "bias") if bias else ("weight",):
        yield Tensor(f"{gguf}.{kind}", f"{checkpoint}.{kind}", (size,))


def stacked(*parts: Any) -> Any:
    """`torch.stack`, without the import."""
    whole = parts[0].new_empty(len(parts), *parts[0].shape)
    for index, part in enumerate(parts):
        whole[index] = part
    return whole
