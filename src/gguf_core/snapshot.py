"""The snapshot: a checkpoint-style folder without weights, from which vLLM builds the model."""

import dataclasses
import functools
import hashlib
import inspect
import json
import math
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gguf_core.errors import refusal
from gguf_core.extensions import Addition, installed
from gguf_core.files import ModelFiles, open_model
from gguf_core.header import Header
from gguf_core.overrides import Overrides
from gguf_core.plan import Plan, Weight, plan_model
from gguf_core.table import Config
from gguf_core.tokenizer import check_tokenizer, stop_token_ids, write_tokenizer

FORMAT_NAME = "gguf"
RECIPE_FILE = "recipe.json"
"""What another machine needs, besides the model, to build the same snapshot."""
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def audit(model: ModelFiles, with_tokenizer: bool = True) -> None:
    """Refuse what `build_snapshot` would, without writing anything. The weights need not be on this machine."""
    plan_model(model)
    if with_tokenizer:
        check_tokenizer(model)


def build_snapshot(
    model: ModelFiles,
    cache_root: Path,
    overrides: Overrides | None = None,
    with_tokenizer: bool = True,
    additions: Mapping[str, Addition] | None = None,
) -> Path:
    """Audit the model and return its snapshot, which is written unless it is already there."""
    overrides, additions = overrides or Overrides(), additions or {}
    config = overrides.apply(_plan_with(model, additions.values()).config)
    for extension, files in additions.values():
        config = extension.configure(config, model, files)
    config = overrides.apply_to_tower(config)
    added = {name: _identify(files) for name, (_, files) in additions.items()}
    config |= {"quantization_config": {"quant_method": FORMAT_NAME, **_identify(model), "additions": added}}
    # vLLM keys its compiled graphs by this folder's name, so the name covers all that shapes them.
    code = [_code_digest(part) for part in (Plan, *(type(extension) for extension, _ in additions.values()))]
    identity = json.dumps([config, overrides.generation_config, with_tokenizer, code])
    folder = cache_root / FORMAT_NAME / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    generation_config = _generation_config(model, overrides.generation_config or {})
    # Left out, these would take transformers' defaults for the model type.
    token_ids = {"bos_token_id": None, "eos_token_id": generation_config["eos_token_id"]}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".writing-") as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir()
            _write_json(draft / "config.json", token_ids | config)
            _write_json(draft / "generation_config.json", generation_config)
            recipe = {"overrides": dataclasses.asdict(overrides), "with_tokenizer": with_tokenizer}
            _write_json(draft / RECIPE_FILE, {"source": config["quantization_config"], **recipe})
            if with_tokenizer:
                write_tokenizer(model, draft)
            for extension, files in additions.values():
                for name, settings in extension.settings(model, files).items():
                    _update_json(draft / name, settings)
            draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else a concurrent start wrote the same snapshot first
            cause = f"its snapshot cannot be written to {folder.parent} ({error.strerror})"
            raise refusal(model.path, cause, "Set VLLM_CACHE_ROOT to a writable folder") from None
    return folder


def snapshot_plan(quantization_config: Mapping[str, Any]) -> Plan:
    """The plan of the files that a snapshot was built from."""
    return _plan_of(json.dumps(quantization_config))


@functools.cache
def _plan_of(quantization_config: str) -> Plan:
    model, additions = snapshot_files(json.loads(quantization_config))
    return _plan_with(model, additions.values())


def snapshot_files(source: Mapping[str, Any]) -> tuple[ModelFiles, dict[str, Addition]]:
    """Open the files that a snapshot's `quantization_config` names, and refuse any that has changed."""
    extensions = installed()
    if missing := source["additions"].keys() - extensions.keys():
        cause = f"the plugin that adds {min(missing)!r} is not loaded in this worker"
        raise refusal(source["file"], cause, "Start again, with the same packages and VLLM_PLUGINS on every node")
    additions = {name: Addition(extensions[name], _reopen(files)) for name, files in source["additions"].items()}
    return _reopen(source), additions


def _plan_with(model: ModelFiles, additions: Iterable[Addition]) -> Plan:
    plan = plan_model(model)
    weights = dict(plan.weights)
    draft_weights: dict[str, Weight] = {}
    for extension, files in additions:
        weights = {name: _nested(weight, extension.text_module(files)) for name, weight in weights.items()}
        (draft_weights if extension.draft_method else weights).update(extension.weights(model, files))
    return Plan(plan.config, weights, draft_weights)


def _nested(weight: Weight, module: str) -> Weight:
    """The weight under the name that vLLM's multimodal model loads it by. The plan keeps it under its old key."""
    top, _, below = weight.entry.checkpoint.partition(".")
    if top != "model" or module == "model":
        return weight
    entry = dataclasses.replace(weight.entry, checkpoint=f"{module}.{below}")
    return dataclasses.replace(weight, entry=entry)


def _identify(files: ModelFiles) -> Config:
    return {"file": str(files.path), "digest": files.digest}


def _reopen(identity: Mapping[str, Any]) -> ModelFiles:
    files = open_model(identity["file"])
    if files.digest != identity["digest"]:
        cause = "this is not the file that the engine was configured from"
        raise refusal(identity["file"], cause, "Start again, with the same file on every node")
    return files


def _generation_config(header: Header, user_config: Config) -> Config:
    config: Config = {}
    for key, name in _SAMPLING_KEYS.items():
        value: Any = header.metadata.get(f"general.sampling.{key}")
        if type(value) in (int, float) and math.isfinite(value):
            config[name] = max(int(value), 0) if key == "top_k" else round(float(value), 6)
    if config:
        config["do_sample"] = True  # transformers rejects sampling settings without it
    user_stops = user_config.get("eos_token_id")
    user_stops = [user_stops] if isinstance(user_stops, int) else user_stops or []
    stops = list(dict.fromkeys([*stop_token_ids(header), *user_stops]))
    return config | user_config | {"eos_token_id": stops or None}


def _write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _update_json(path: Path, content: Config) -> None:
    _write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | content)


@functools.cache
def _code_digest(member: type) -> str:
    """Stands in for the version of this class's package, which does not change in an editable install."""
    sources = sorted(Path(inspect.getfile(member)).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
