"""Checked access to the `tokenizer.ggml.*` keys."""

import functools
from enum import IntEnum
from typing import Any, TypeVar

from gguf_core.errors import GGUFError, refusal
from gguf_core.header import Header, surely_pairs

T = TypeVar("T")

_PREFIX = "tokenizer.ggml."
_REMEDY = "Pass --tokenizer with the original model's folder or Hub repository"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Each getter refuses a value of the wrong kind, and a missing one that has no default."""

    def __init__(self, header: Header) -> None:
        self._header = header

    def __contains__(self, key: str) -> bool:
        return _PREFIX + key in self._header.metadata

    @property
    def architecture(self) -> str:
        return self._header.architecture

    @property
    def template(self) -> str:
        return str(self._header.metadata.get("tokenizer.chat_template", ""))

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The tokens by id, without the fillers that the converter appends to match the embedding."""
        tokens = self._list("tokens", str)
        end = len(tokens)
        while end and tokens[end - 1] == f"[PAD{end - 1}]":
            end -= 1
        if not end:
            raise self.refusal("tokens", "is empty")
        return tokens[:end]

    @functools.cached_property
    def types(self) -> list[int]:
        if "token_type" not in self:
            return [TokenType.NORMAL] * len(self.tokens)
        return self._per_token("token_type", int)

    def scores(self) -> list[float]:
        return self._per_token("scores", int, float)

    def merge_lines(self) -> list[str]:
        """Each is two tokens with a space between them. The first may itself start with one."""
        lines = self._list("merges", str)
        if odd := [line for line in lines if " " not in line or (line[0] == " " and " " not in line[1:])]:
            raise self.refusal("merges", f"holds {odd[0]!r:.60}, which is not a pair of tokens")
        return lines

    def check_merges(self) -> None:
        if not surely_pairs(self._header.metadata, f"{_PREFIX}merges"):
            self.merge_lines()

    def merges(self) -> list[tuple[str, str]]:
        return [(line[: (gap := line.find(" ", 1))], line[gap + 1 :]) for line in self.merge_lines()]

    def token_id(self, role: str) -> int | None:
        """The id of the token with this role, such as "eos". Converters write -1 for none, or its unsigned twin."""
        index = self.value(f"{role}_token_id", int, -1)
        return index if 0 <= index < len(self.tokens) else None

    def marker_id(self, role: str) -> int | None:
        """Likewise, but not a letter or sign. The converter copies a config's default ids, such as 0 or 1."""
        index = self.token_id(role)
        is_text = index is not None and len(self.tokens[index]) == 1 and self.types[index] == TokenType.NORMAL
        return None if is_text else index

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._header.metadata.get(_PREFIX + key, default)
        if value is None:
            raise self.refusal(key, "is missing")
        if not isinstance(value, kind):
            raise self.refusal(key, f"is {value!r:.60}, not of the type {kind.__name__}")
        return value

    def refusal(self, key: str, problem: str) -> GGUFError:
        return refusal(self._header.path, f"the key {_PREFIX}{key} {problem}", _REMEDY)

    def _list(self, key: str, *kinds: type) -> list[Any]:
        values = self.value(key, list)
        if values and type(values[0]) not in kinds:  # a file's lists are of one type
            raise self.refusal(key, f"is not a list of {kinds[-1].__name__}")
        return values

    def _per_token(self, key: str, *kinds: type) -> list[Any]:
        values = self._list(key, *kinds)
        if len(values) < len(self.tokens):
            raise self.refusal(key, f"has {len(values):,} entries for {len(self.tokens):,} tokens")
        return values[: len(self.tokens)]
