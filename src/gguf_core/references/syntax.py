"""The forms of a reference. Whatever exists on this machine wins over the Hub."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gguf_core.references.names import QUANT

_TAGGED = re.compile(r"(?P<place>.+):(?P<tag>[\w.-]+)")
_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+\.gguf))?", re.IGNORECASE)


@dataclass(frozen=True)
class HubOptions:
    """vLLM's --revision, --hf-token and --download-dir."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None
    offline: bool = False


@dataclass(frozen=True)
class Reference:
    path: Path
    """Absolute, or within `repo` if there is one."""
    repo: str | None = None
    tag: str | None = None

    @classmethod
    def parse(cls, reference: str | os.PathLike[str]) -> "Reference":
        place, tag = os.path.expanduser(reference), None
        if not os.path.lexists(place) and (tagged := _TAGGED.fullmatch(place)):
            base = tagged["place"]
            if os.path.isdir(base) or _ON_HUB.fullmatch(base) or QUANT.fullmatch(tagged["tag"]):
                place, tag = base, tagged["tag"]
        on_hub = None if os.path.lexists(place) else _ON_HUB.fullmatch(place)
        if on_hub and not tag and place.lower().endswith(".gguf"):
            is_misspelt_file = not on_hub["file"] or os.path.isdir(os.path.dirname(place))
            on_hub = None if is_misspelt_file else on_hub
        if on_hub:
            return cls(Path(on_hub["file"] or ""), on_hub["repo"], tag)
        return cls(Path(place).absolute(), None, tag)

    @property
    def is_folder(self) -> bool:
        """Whether a model is still to be chosen from it."""
        return self.path == Path() if self.repo else os.path.isdir(self.path)
