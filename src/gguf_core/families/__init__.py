"""The model families. Each module here defines `FAMILIES`, and is found by being here."""

import functools
import importlib
import pkgutil

from gguf_core.errors import refusal
from gguf_core.header import Header
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Family


@functools.cache
def _registry() -> dict[str, Family]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    families = (family for name in modules for family in importlib.import_module(name).FAMILIES)
    return {family.architecture: family for family in families}


def all_families() -> dict[str, Family]:
    """Those that can be served, by architecture."""
    return {name: family for name, family in _registry().items() if not family.drafts_for}


def all_drafters() -> dict[str, Family]:
    return {name: family for name, family in _registry().items() if family.drafts_for}


def find_family(header: Header) -> Family:
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _registry():
        cause = f"the architecture {architecture!r:.60} is not supported"
        raise refusal(header.path, cause, f"Use one of: {', '.join(sorted(all_families()))}")
    return _registry()[architecture]


def config_of(header: Header) -> Config:
    """The config.json of the checkpoint that the file was converted from."""
    return find_family(header).config(Hyperparameters(header))
