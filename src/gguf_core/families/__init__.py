"""The model families. Each module here defines `FAMILIES`, and is found by being here."""

import functools
import importlib
import pkgutil

from gguf_core.errors import refusal
from gguf_core.header import Header
from gguf_core.table import Family


@functools.cache
def all_families() -> dict[str, Family]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    families = (family for name in modules for family in importlib.import_module(name).FAMILIES)
    return {family.architecture: family for family in families}


def find_family(header: Header) -> Family:
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in all_families():
        cause = f"the architecture {architecture!r:.60} is not supported"
        raise refusal(header.path, cause, f"Use one of: {', '.join(sorted(all_families()))}")
    return all_families()[architecture]
