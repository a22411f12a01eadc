"""Checked access to the metadata keys that start with the architecture's name."""

import math
from collections.abc import Callable
from typing import Any

from gguf_core.errors import GGUFError, refusal
from gguf_core.files import read_floats
from gguf_core.header import Header

CONVERT_AGAIN = "Convert the model again with llama.cpp, or use another file"


class Hyperparameters:
    """Each getter refuses a value of the wrong kind, and a missing one that has no default."""

    def __init__(self, header: Header, prefix: str | None = None) -> None:
        self.header = header
        self._prefix = f"{prefix or header.architecture}."

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) is int and value >= minimum

        return int(self.get(key, default, is_valid, f"a whole number of at least {minimum}"))

    def number(self, key: str, default: float | None = None) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        # The file holds float32: seven digits give back the 1e-6 that the checkpoint said.
        return float(f"{self.get(key, default, is_valid, 'a finite number of at least 0'):.7g}")

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, default, lambda value: value in (False, True), "true or false"))

    def flags(self, key: str, default: list[bool]) -> list[bool]:
        """As many as `default` has, such as one for each layer."""

        def is_valid(values: Any) -> bool:
            return isinstance(values, list) and len(values) == len(default) and all(flag in (0, 1) for flag in values)

        return self.get(key, default, is_valid, f"a list of {len(default)} flags")

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.get(key, default, lambda value: isinstance(value, str), "text"))

    def get(self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = self.header.metadata.get(self._prefix + key, default)
        if value is None:
            raise self.refusal(key, "is missing")
        if not is_valid(value):
            raise self.refusal(key, f"is {value!r:.60}, not {expected}")
        return value

    def has_tensor(self, *names: str) -> bool:
        """Whether the file has any of these tensors."""
        return any(name in self.header.tensors for name in names)

    def floats(self, name: str, count: int) -> list[float]:
        """The values of a small tensor, or none unless it is there with this many."""
        tensor = self.header.tensors.get(name)
        return read_floats(tensor) if tensor and tensor.shape == (count,) else []

    def tensor_refusal(self, name: str, problem: str) -> GGUFError:
        return refusal(self.header.path, f"the tensor {name!r} {problem}", CONVERT_AGAIN)

    def refusal(self, key: str, problem: str) -> GGUFError:
        return refusal(self.header.path, f"the key {self._prefix}{key} {problem}", CONVERT_AGAIN)
