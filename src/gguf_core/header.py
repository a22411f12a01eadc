"""Read the header of one GGUF file: its metadata, and where each tensor lies.

Every count, length and offset is checked against the file's size before it is used.
"""

import hashlib
import itertools
import math
import mmap
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gguf_core.errors import GGUFError, refusal
from gguf_core.ggml_types import TYPES, GGMLType

MAGIC = b"GGUF"
ReadRange = Callable[[int, int], bytes]
"""Given an offset and a length, those bytes of a file."""

_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# A length ends in zeros. Then comes a string in which no space is seen, not counting one that is the next length.
_UNSPACED = re.compile(rb"\0\0\0\0\0\0(?=[^\0])(?!.[^ \0]*+ (?!.\0))", re.DOTALL)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
_MAX_NESTING = 4
# Far above real files: the largest vocabularies take 16 MiB and half a million entries.
_MAX_HEADER_BYTES = 256 << 20
_MAX_ENTRIES = 4 << 20
_MAX_RECORDS = 1 << 16  # keys, tensors and arrays within arrays, which cost far more than a token does
_MAX_NAME_BYTES = 1 << 10
_FIRST_RANGE = 256 << 10
_DOWNLOAD_AGAIN = "Download the file again"


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of a file. `shape` is in PyTorch's order, `offset` from the file's start."""

    name: str
    shape: tuple[int, ...]
    type: GGMLType
    path: Path
    offset: int
    read_range: ReadRange | None = field(default=None, compare=False, repr=False)
    """Set if the file is not on this machine."""

    def read(self) -> bytes:
        if self.read_range:
            return self.read_range(self.offset, self.nbytes)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.nbytes)

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_values * self.type.block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    """What a GGUF says about itself. `digest` is a hash of the header's bytes."""

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    digest: str

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


class _EncodedStrings(NamedTuple):
    """An array of strings whose lengths have been checked, as it lies in the file."""

    data: bytes

    def decode(self) -> list[str]:
        data, unpack = self.data, _LENGTH.unpack_from
        strings, end, size = [], 0, len(data)
        while end < size:
            start = end + 8
            end = start + unpack(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "replace"))
        return strings


class _Metadata(Mapping[str, Any]):
    """Decodes arrays of strings on first use, since only the tokenizer needs the vocabulary."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._values[key], _EncodedStrings):
            value = self._values[key] = value.decode()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def surely_pairs(metadata: Mapping[str, Any], key: str) -> bool:
    """Whether the bytes of a list of strings show a space after each one's start. That is far quicker than decoding.

    False is no proof of the opposite.
    """
    value = metadata._values.get(key) if isinstance(metadata, _Metadata) else None
    return isinstance(value, _EncodedStrings) and not _UNSPACED.search(value.data + _LENGTH.pack(1))


class _LongerHeaderError(Exception):
    """The header goes on past the bytes that have been fetched."""


class _Cursor:
    """Reads the header's values in order, never past the end of the file. `data` may be only the file's start."""

    def __init__(self, path: Path, data: mmap.mmap | bytes, size: int) -> None:
        self.path, self.data, self.size = path, data, size
        self.position = self.entries = self.records = 0

    def damaged(self, cause: str) -> GGUFError:
        return refusal(self.path, f"the header is damaged: {cause}", _DOWNLOAD_AGAIN)

    def require(self, size: int) -> None:
        if self.position + size > self.size:
            cause = f"the file is cut short or damaged: its header runs past its {self.size:,} bytes"
            raise refusal(self.path, cause, _DOWNLOAD_AGAIN)
        if self.position + size > _MAX_HEADER_BYTES:
            raise self.damaged(f"it is larger than {_MAX_HEADER_BYTES >> 20} MiB")

    def take(self, size: int) -> bytes:
        self.require(size)
        if self.position + size > len(self.data):
            raise _LongerHeaderError
        self.position += size
        return self.data[self.position - size : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        """The length of a list, each of whose entries takes at least a byte."""
        count: int = self.number("Q")
        self.require(count)
        self.entries += count
        if self.entries > _MAX_ENTRIES:
            raise self.damaged(f"it lists more than {_MAX_ENTRIES:,} entries")
        return count

    def each_record(self, count: int) -> range:
        self.records += count
        if self.records > _MAX_RECORDS:
            raise self.damaged(f"it has more than {_MAX_RECORDS:,} keys, tensors and nested values")
        return range(count)

    def name(self) -> str:
        self.require(length := self.number("Q"))
        if length > _MAX_NAME_BYTES:
            raise self.damaged(f"a name is longer than {_MAX_NAME_BYTES:,} bytes")
        return self.take(length).decode(errors="replace")

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self, count: int) -> _EncodedStrings:
        data, unpack, end = self.data, _LENGTH.unpack_from, self.position
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):
            end = max(end, len(data)) + 1
        return _EncodedStrings(self.take(end - self.position))

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALAR_CODES:
            return self.number(_SCALAR_CODES[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.damaged(f"a value has the unknown type {kind}")
        if depth == _MAX_NESTING:
            raise self.damaged(f"arrays are nested more than {_MAX_NESTING} deep")
        kind, count = self.number("I"), self.count()
        if kind in _SCALAR_CODES:
            return list(self.numbers(_SCALAR_CODES[kind], count))
        if kind == _STRING and depth == 0:
            return self.strings(count)
        return [self.value(kind, depth + 1) for _ in self.each_record(count)]


def read_header(path: str | os.PathLike[str]) -> Header:
    """Read and check the header of the file at `path`, or raise `GGUFError`."""
    path = Path(path)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise refusal(path, "this is not a file", "Give the path of a GGUF file")
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(_Cursor(path, data, len(data)))
    except OSError as error:
        cause = f"the file cannot be read ({error.strerror})"
        raise refusal(path, cause, "Check its path and permissions") from None


def fetch_header(path: Path, size: int, read_range: ReadRange) -> Header:
    """The same for a file of `size` bytes that lies elsewhere. Only its start is fetched."""
    start = read_range(0, min(size, _FIRST_RANGE)) if size else b""
    _check_magic(path, start[:64])
    while True:
        try:
            return _parse(_Cursor(path, start, size), read_range)
        except _LongerHeaderError:
            start += read_range(len(start), min(size, 4 * len(start)) - len(start))


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(MAGIC):
        return
    if start.startswith(b"version https://git-lfs"):
        raise refusal(path, "this is a Git LFS pointer, not a GGUF file", "Run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        remedy = "Download it from the file's own link, with a token if it needs one"
        raise refusal(path, "this is a saved web page, not a GGUF file", remedy)
    found = f"it starts with {start[:16]!r}" if start else "it is empty"
    raise refusal(path, f"this is not a GGUF file: {found}", _DOWNLOAD_AGAIN)


def _parse(cursor: _Cursor, read_range: ReadRange | None = None) -> Header:
    cursor.take(len(MAGIC))
    if (version := cursor.number("I")) not in (2, 3):
        kind = "big-endian" if version and version % 0x10000 == 0 else f"version {version}"
        remedy = "Use a little-endian file of version 2 or 3"
        raise refusal(cursor.path, f"{kind} GGUF files are not supported", remedy)
    tensor_count, key_count = cursor.count(), cursor.count()

    values: dict[str, Any] = {}
    for _ in cursor.each_record(key_count):
        if (key := cursor.name()) in values:
            raise cursor.damaged(f"the key {key!r} appears twice")
        values[key] = cursor.value(cursor.number("I"))
    alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")

    entries = [_tensor_entry(cursor) for _ in cursor.each_record(tensor_count)]
    start = _align(cursor.position, alignment)
    tensors: dict[str, TensorInfo] = {}
    for name, shape, ggml_type, offset in entries:
        if name in tensors:
            raise cursor.damaged(f"the tensor {name!r} appears twice")
        tensors[name] = TensorInfo(name, shape, ggml_type, cursor.path, start + offset, read_range)
    _check_extents(cursor, list(tensors.values()), start, alignment)
    digest = hashlib.sha256(cursor.data[: cursor.position]).hexdigest()
    return Header(cursor.path, _Metadata(values), tensors, digest)


def _tensor_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], GGMLType, int]:
    name, rank = cursor.name(), cursor.number("I")
    if rank > _MAX_DIMENSIONS:
        raise cursor.damaged(f"the tensor {name!r} has {rank} dimensions")
    shape = cursor.numbers("Q", rank)[::-1] or (1,)
    type_id, offset = cursor.number("I"), cursor.number("Q")
    if type_id not in TYPES:
        cause = f"the tensor {name!r} has type {type_id}, which is not supported"
        remedy = f"Use a file whose types are among {', '.join(t.name for t in TYPES.values())}"
        raise refusal(cursor.path, cause, remedy)
    ggml_type = TYPES[type_id]
    if 0 in shape or shape[-1] % ggml_type.block_values:
        raise cursor.damaged(f"the {ggml_type.name} tensor {name!r} cannot have the shape {shape}")
    return name, shape, ggml_type, offset


def _check_extents(cursor: _Cursor, tensors: list[TensorInfo], start: int, alignment: int) -> None:
    """Tensors lie end to end, so a gap or an overlap shows a type that means something else."""
    if not tensors:
        return
    tensors.sort(key=lambda tensor: tensor.offset)
    if tensors[0].offset != start:
        raise cursor.damaged(f"the first tensor, {tensors[0].name!r}, is not at the data's start")
    for tensor, following in itertools.pairwise(tensors):
        if (room := following.offset - tensor.offset) != _align(tensor.nbytes, alignment):
            cause = (
                f"the tensor {tensor.name!r} takes {room:,} bytes, "
                f"but its type {tensor.type.name} needs {tensor.nbytes:,}"
            )
            remedy = "It is damaged or comes from a fork of llama.cpp: use another file"
            raise refusal(cursor.path, cause, remedy)
    if (missing := tensors[-1].offset + tensors[-1].nbytes - cursor.size) > 0:
        cause = f"the file is cut short: {missing:,} bytes are missing"
        raise refusal(cursor.path, cause, _DOWNLOAD_AGAIN)


def _align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
