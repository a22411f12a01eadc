"""The speculative config of a GGUF target: which files draft, and what vLLM is told of them."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from gguf_core.engine.claiming import hub_options
from gguf_core.errors import GGUFError, refusal
from gguf_core.extensions import Addition, Request, installed
from gguf_core.families import find_family
from gguf_core.files import ModelFiles
from gguf_core.references import HubOptions, Role, find_model, is_gguf_reference
from gguf_core.snapshot import build_snapshot

logger = init_logger(f"vllm.{__name__}")

_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_MTP = "mtp"


def wants_sidecar(args: EngineArgs) -> bool:
    """Whether an MTP layer is to draft, and the user has not said which."""
    settings = _gather_settings(args)
    return _method(settings) == _MTP and not settings.get("model")


def read_request(args: EngineArgs) -> Request:
    if not (settings := _gather_settings(args)):
        return Request()
    method, reference = _method(settings), settings.get("model")
    if not reference:
        return Request(True, method)
    hub = dataclasses.replace(hub_options(args), revision=settings.get("revision"))
    if not is_gguf_reference(reference, hub):
        return Request(speculates=True)  # a checkpoint brings its own weights, whatever the method
    settings.pop("revision", None)
    return Request(True, method, _fetch_drafter(reference, hub, method))


def _gather_settings(args: EngineArgs) -> dict[str, Any]:
    """Move the --spec-* flags into a copy of the speculative config, which is then ours to edit."""
    settings = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    for flag, key in _FLAGS.items():
        if getattr(args, flag) is not None and key not in settings:  # vLLM reports a key that is given twice
            settings[key] = getattr(args, flag)
            setattr(args, flag, None)
    if settings:
        args.speculative_config = settings
    return settings


def _method(settings: Mapping[str, Any]) -> str | None:
    method = settings.get("method")
    return _MTP if str(method).endswith(f"_{_MTP}") else method  # older names, such as qwen3_5_mtp


def _fetch_drafter(reference: str, hub: HubOptions, method: str | None) -> ModelFiles:
    """A sidecar or a whole model. Where a folder has both, the method decides."""
    likely, other = (Role.SIDECAR, Role.MODEL) if method == _MTP else (Role.MODEL, Role.SIDECAR)
    try:
        source = find_model(reference, hub, likely)
    except GGUFError:
        with contextlib.suppress(GGUFError):
            return find_model(reference, hub, other).download()
        raise
    return source.download()


def point_at_drafter(
    args: EngineArgs, model: ModelFiles, request: Request, additions: Mapping[str, Addition], cache_root: Path
) -> list[ModelFiles]:
    """Put a snapshot in place of a GGUF that drafts. Returns the files, other than the model's, that hold a drafter."""
    settings: dict[str, Any] = args.speculative_config
    for extension, files in additions.values():
        if extension.draft_method:
            settings["method"] = extension.draft_method
            settings.pop("model", None)  # vLLM then builds the drafter from the target's snapshot
            if find_family(files).drafts_for:
                settings["model"] = str(build_snapshot(files, cache_root, with_tokenizer=False))
            return [] if files.path == model.path else [files]
    if request.draft_method == _MTP and all(extension.draft_method != _MTP for extension in installed().values()):
        cause = "MTP was asked for, but the plugin gguf_mtp is not loaded"
        raise refusal(model.path, cause, "Add gguf_mtp to VLLM_PLUGINS")
    if request.draft_files is None:
        return []
    if request.draft_method not in (None, "draft_model"):
        cause = f"a GGUF file cannot be the drafter of the method {request.draft_method!r}"
        raise refusal(
            request.draft_files.path, cause, 'Use "method": "draft_model", or give that drafter\'s checkpoint'
        )
    with_tokenizer = bool(settings.get("use_heterogeneous_vocab"))  # else the target's is used
    settings["model"] = str(build_snapshot(request.draft_files, cache_root, with_tokenizer=with_tokenizer))
    return [request.draft_files]
