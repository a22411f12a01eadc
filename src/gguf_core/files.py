"""A model's files, read as one header."""

import hashlib
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf_core.errors import refusal
from gguf_core.header import MAGIC, Header, TensorInfo, read_header

_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)?", re.IGNORECASE)
_ALL_PARTS = "Put every part of one download in the same folder, under its original name"


@dataclass(frozen=True)
class ModelFiles(Header):
    """A whole model: the first part's path and metadata, and the tensors of all parts."""

    parts: tuple[Path, ...]


class Store:
    """Where files lie: on this machine, unless a subclass says otherwise."""

    def list_folder(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """The files and the folders in `folder`, without hidden ones. What cannot be listed is empty."""
        _, folders, files = next(os.walk(folder), ("", [], []))
        return _visible(folder, files), _visible(folder, folders)

    def exists(self, path: Path) -> bool:
        return os.path.exists(path)

    def is_gguf(self, path: Path) -> bool:
        """Whether a file in a folder counts. A download in progress has a further suffix, and a blob has none."""
        return path.suffix.lower() == ".gguf" or (not path.suffix and starts_like_gguf(path))

    def header(self, path: Path) -> Header:
        if os.path.exists(f"{path}.aria2"):  # it gives a file its full size before it has the bytes
            raise refusal(path, "aria2 has not finished downloading this file", "Let it finish")
        return read_header(path)

    def download(self, paths: Sequence[Path]) -> Sequence[Path]:
        """The same files on this machine."""
        return paths


LOCAL = Store()


def _visible(folder: Path, names: list[str]) -> list[Path]:
    return [folder / name for name in sorted(names) if not name.startswith(".")]


def starts_like_gguf(path: str | os.PathLike[str]) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def without_part_number(path: Path) -> Path:
    """One name for all the parts of a split file."""
    name = _PART_NAME.fullmatch(path.name)
    return path.with_name(f"{name['stem']}.gguf") if name else path


def open_model(path: str | os.PathLike[str]) -> ModelFiles:
    """Read the model that `path` is the file, or any one part, of."""
    # Links stay unresolved: in a Hub cache the other parts lie beside the link.
    return join_parts(Path(os.path.expanduser(path)).absolute(), LOCAL)


def join_parts(path: Path, store: Store) -> ModelFiles:
    headers = _read_parts(store.header(path), store)
    first = headers[0]
    tensors: dict[str, TensorInfo] = {}
    for header in headers:
        if repeated := tensors.keys() & header.tensors.keys():
            cause = f"the tensor {min(repeated)!r} is also in an earlier part"
            raise refusal(header.path, cause, _ALL_PARTS)
        tensors.update(header.tensors)
    if len(headers) > 1 and first.metadata.get("split.tensors.count") != len(tensors):
        cause = f"the parts hold {len(tensors)} tensors, which is not the number they declare"
        raise refusal(first.path, cause, _ALL_PARTS)
    digest = hashlib.sha256("".join(header.digest for header in headers).encode()).hexdigest()
    return ModelFiles(first.path, first.metadata, tensors, digest, tuple(h.path for h in headers))


def _read_parts(named: Header, store: Store) -> list[Header]:
    count = named.metadata.get("split.count", 1)
    if count in (0, 1):  # llama-gguf-split writes 0 when it merges parts
        return [named]
    name = _PART_NAME.fullmatch(named.path.name)
    if name is None or type(count) is not int or int(name["count"]) != count:
        cause = f"this is one of {count!r:.20} parts, but is not named like NAME-00001-of-00002.gguf"
        raise refusal(named.path, cause, _ALL_PARTS)
    headers = []
    for index in range(count):
        ending = f"-{index + 1:05}-of-{count:05}{name['suffix'] or ''}"
        path = named.path.with_name(name["stem"] + ending)
        if not store.exists(path):
            raise refusal(path, f"part {index + 1} of {count} is missing", _ALL_PARTS)
        header = named if path == named.path else store.header(path)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, count):
            raise refusal(path, f"this is not part {index + 1} of {count}", _ALL_PARTS)
        headers.append(header)
    return headers


def read_floats(tensor: TensorInfo) -> list[float]:
    """The values of a small F32 tensor, such as a list of scales."""
    if tensor.type.name != "F32":
        cause = f"the tensor {tensor.name!r} is {tensor.type.name}, not F32"
        raise refusal(tensor.path, cause, "Convert the model again with llama.cpp")
    return [value for (value,) in struct.iter_unpack("<f", tensor.read())]
