"""From the user's reference to the model's files, read as one header."""

import hashlib
import os
import re
import struct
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


def is_gguf_reference(reference: str | os.PathLike[str]) -> bool:
    """Whether the user means a GGUF file: one that is named so, or starts like one."""
    path = os.path.expanduser(reference)
    if path.lower().endswith(".gguf"):
        return not os.path.isdir(path)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def open_model(reference: str | os.PathLike[str]) -> ModelFiles:
    """Read the model that `reference` is a file, or any one part, of."""
    # Links stay unresolved: in a Hub cache the other parts lie beside the link.
    named = read_header(Path(os.path.expanduser(reference)).absolute())
    headers = _read_parts(named)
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


def _read_parts(named: Header) -> list[Header]:
    count = named.metadata.get("split.count", 1)
    if count in (0, 1):  # llama-gguf-split writes 0 when it merges parts
        return [named]
    name = _PART_NAME.fullmatch(named.path.name)
    if name is None or int(name["count"]) != count:
        cause = f"this is one of {count} parts, but is not named like NAME-00001-of-00002.gguf"
        raise refusal(named.path, cause, _ALL_PARTS)
    headers = []
    for index in range(count):
        ending = f"-{index + 1:05}-of-{count:05}{name['suffix'] or ''}"
        path = named.path.with_name(name["stem"] + ending)
        if not path.exists():
            raise refusal(path, f"part {index + 1} of {count} is missing", _ALL_PARTS)
        header = named if path == named.path else read_header(path)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, count):
            raise refusal(path, f"this is not part {index + 1} of {count}", _ALL_PARTS)
        headers.append(header)
    return headers


def read_floats(tensor: TensorInfo) -> list[float]:
    """The values of a small F32 tensor, such as a list of scales."""
    if tensor.type.name != "F32":
        cause = f"the tensor {tensor.name!r} is {tensor.type.name}, not F32"
        raise refusal(tensor.path, cause, "Convert the model again with llama.cpp")
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        return [value for (value,) in struct.iter_unpack("<f", file.read(tensor.nbytes))]
