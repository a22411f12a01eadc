"""The interface for packages that add weights to a model, such as a drafter or a vision tower.
They import nothing else of core.

A package calls `register` from its own `vllm.general_plugins` entry point, which vLLM runs in each of its processes.
"""

import abc
import functools
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gguf_core.decoder import draft_blocks, layer_count, layer_norm, linear
from gguf_core.errors import GGUFError, refusal
from gguf_core.families import all_drafters, config_of, find_family
from gguf_core.files import ModelFiles, read_floats
from gguf_core.hyperparameters import CONVERT_AGAIN, Hyperparameters
from gguf_core.plan import Weight, plan_weights
from gguf_core.references import Role, Source
from gguf_core.references.roles import projector_type, role_of
from gguf_core.table import Config, Entry, Tensor, Unused, within
from gguf_core.transforms import joined, minus_one

__all__ = [
    "CONVERT_AGAIN",
    "Addition",
    "Config",
    "Entry",
    "Extension",
    "GGUFError",
    "Hyperparameters",
    "ModelFiles",
    "Request",
    "Role",
    "Source",
    "Tensor",
    "Unused",
    "Weight",
    "all_drafters",
    "choose_additions",
    "config_of",
    "draft_blocks",
    "find_family",
    "installed",
    "joined",
    "layer_count",
    "layer_norm",
    "linear",
    "minus_one",
    "plan_weights",
    "projector_type",
    "read_floats",
    "refusal",
    "register",
    "role_of",
    "within",
]


@dataclass(frozen=True)
class Request:
    """What the engine's arguments ask for."""

    speculates: bool = False
    draft_method: str | None = None
    """Also None where vLLM is to infer it from the draft model."""
    draft_files: ModelFiles | None = None
    """The GGUF that the speculative config names as its model."""
    projector: ModelFiles | None = None
    """The mmproj that was named or found, and that fits the model."""


class Extension(abc.ABC):
    """Only `weights` and `text_module` are called in the workers. Nothing here may import torch or vLLM."""

    draft_method: str | None = None
    """Set if the weights are the drafter of this speculative method. It borrows the model's embedding and head.

    Chosen files whose architecture is one of `all_drafters` add no weights: they get a snapshot of their own.
    """
    projector_types: Collection[str] = ()
    """The types of mmproj that it reads."""

    @abc.abstractmethod
    def choose(self, model: ModelFiles, request: Request) -> ModelFiles | None:
        """The files to use at this start, perhaps the model's own, or None. Raises `GGUFError` to stop the start."""

    @abc.abstractmethod
    def configure(self, config: Config, model: ModelFiles, files: ModelFiles) -> Config:
        """The config to serve, given the one that would be served without the chosen files."""

    @abc.abstractmethod
    def weights(self, model: ModelFiles, files: ModelFiles) -> Mapping[str, Weight]:
        """Audit the chosen files, and return their weights by checkpoint name."""

    def misfit(self, model: ModelFiles, projector: ModelFiles) -> str | None:
        """Why a projector of one of its types and of the right width is not this model's, if it is not."""
        return None

    def text_module(self, files: ModelFiles) -> str:
        """Where the checkpoint with the chosen files has what a text model's calls `model`."""
        return "model"

    def settings(self, model: ModelFiles, files: ModelFiles) -> Mapping[str, Config]:
        """Further JSON files of the snapshot, by name. Keys are added to one that is already there."""
        return {}


class Addition(NamedTuple):
    """An extension, and the files that it has chosen."""

    extension: Extension
    files: ModelFiles


_classes: dict[str, str] = {}


def register(name: str, extension_class: str) -> None:
    """`extension_class` is "module:Class". It is imported only when a GGUF file is served."""
    _classes[name] = extension_class


def installed() -> dict[str, Extension]:
    """By name, whatever the order of registration. Drafters are first, so that they configure the bare text model."""
    extensions = [(name, _instance(_classes[name])) for name in sorted(_classes)]
    return dict(sorted(extensions, key=lambda item: item[1].draft_method is None))


def choose_additions(model: ModelFiles, request: Request) -> dict[str, Addition]:
    choices = ((name, extension, extension.choose(model, request)) for name, extension in installed().items())
    return {name: Addition(extension, files) for name, extension, files in choices if files}


@functools.cache
def _instance(extension_class: str) -> Extension:
    return pkgutil.resolve_name(extension_class)()
