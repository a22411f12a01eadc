"""The releases of vLLM that can serve a GGUF. This runs on all others too, so it asks almost nothing of vLLM."""

import os

from vllm.version import __version__, __version_tuple__

from gguf_core.errors import refusal
from gguf_core.references import is_gguf_reference
from gguf_core.references.syntax import Reference

OLDEST, NEWEST = (0, 32), (0, 36)
ANY_VERSION_VARIABLE = "VLLM_GGUF_ALLOW_ANY_VERSION"


def is_supported() -> bool:
    return OLDEST <= __version_tuple__[:2] <= NEWEST or os.getenv(ANY_VERSION_VARIABLE) == "1"


def refuse_if_gguf(model: str) -> None:
    """The Hub is not asked, since an old vLLM may come with a client that we cannot use."""
    parsed = Reference.parse(model)
    is_bare_repository = parsed.repo and parsed.is_folder and not parsed.tag
    if "gguf" in str(parsed.repo).lower() if is_bare_repository else is_gguf_reference(model):
        supported = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        cause = f"vllm-gguf-suite serves GGUF files on vLLM {supported}, and this is vLLM {__version__}"
        raise refusal(model, cause, f"Install one of those, or set {ANY_VERSION_VARIABLE}=1 to try this one")
