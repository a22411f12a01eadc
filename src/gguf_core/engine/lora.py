"""Load a LoRA adapter for a GGUF model, from PEFT's folder or llama.cpp's file, and see that all of it is applied."""

import copy
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as functional
from safetensors.torch import save_file

from gguf_core.adapters import EMBEDDING, MERGE_IT, dense_targets, plan_adapter
from gguf_core.engine.names import canonical
from gguf_core.engine.reading import dense_values
from gguf_core.engine.stages import absent_prefixes
from gguf_core.errors import refusal
from gguf_core.plan import Plan
from gguf_core.references import Role, find_model, is_gguf_reference
from gguf_core.snapshot import snapshot_files, snapshot_plan

_PEFT_CONFIG = "adapter_config.json"
_TEXT_MODULES = ("layers.", EMBEDDING, "lm_head")


def load_adapter(load: Callable[[Any], Any], request: Any, manager: Any, source: Mapping[str, Any]) -> Any:
    """`load` is vLLM's own, `manager` its `LoRAModelManager`, and `source` the model's `quantization_config`."""
    reference = request.lora_path
    if is_gguf_reference(reference, unless=re.compile(re.escape(_PEFT_CONFIG))):
        with tempfile.TemporaryDirectory() as folder:
            write_as_peft(reference, source, Path(folder))
            request = copy.copy(request)
            request.lora_path = folder
            adapter = load(request)
    else:
        adapter = load(request)
    _require_fit(reference, adapter.loras, snapshot_plan(source))
    adapter.loras = _by_module(reference, adapter.loras, manager, snapshot_plan(source))
    return adapter


def write_as_peft(reference: str, source: Mapping[str, Any], folder: Path) -> None:
    """Each module may have a rank and a scale of its own, so they are padded to one rank and scaled here."""
    architecture = snapshot_files(source)[0].architecture
    modules = plan_adapter(find_model(reference, role=Role.ADAPTER).download(), architecture, snapshot_plan(source))
    rank, tensors = max(factors.b.entry.shape[-1] for factors in modules), {}
    for factors in modules:
        a, b = dense_values(factors.a).float(), dense_values(factors.b).float() * factors.scale
        names = ("lora_A.weight", "lora_B.weight")
        if factors.module.endswith(EMBEDDING):
            a, names = a.T, ("lora_embedding_A", "lora_embedding_B")
        padded = functional.pad(a, (0, 0, 0, rank - len(a))), functional.pad(b, (0, rank - len(a)))
        for name, values in zip(names, padded, strict=True):
            tensors[f"base_model.model.{factors.module}.{name}"] = values.contiguous()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({factors.module.rpartition(".")[2] for factors in modules})
    (folder / _PEFT_CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))


def _by_module(reference: str, loras: Mapping[str, Any], manager: Any, plan: Plan) -> dict[str, Any]:
    """Give each pair of factors its module's name. vLLM would skip without a word one that is named otherwise.

    The names differ if the adapter was trained with a vision tower and the model is served without, or the reverse.
    """
    parts = (part for fused in manager.packed_modules.values() for part in fused)
    modules = {canonical(name): name for name in (*manager.modules, *parts)}
    targets, elsewhere = manager.lora_config.target_modules, absent_prefixes(manager.model)
    is_users_choice = targets and not (plan.has_packed_experts and sorted(targets) == dense_targets(plan))
    for name in loras:
        key = canonical(name)
        is_due = key.startswith(_TEXT_MODULES) and ".experts" not in key and not f"{key}.".startswith(elsewhere)
        if is_due and key not in modules and not is_users_choice:
            cause = f"it adapts {name!r}, for which this engine has no LoRA"
            raise refusal(reference, cause, "List every module that it adapts in --lora-target-modules")
    return {modules.get(canonical(name), name): factors for name, factors in loras.items()}


def _require_fit(reference: str, loras: Mapping[str, Any], plan: Plan) -> None:
    """vLLM would apply the factors of a smaller model to a corner of each layer."""
    shapes = {canonical(name): weight.entry.shape for name, weight in plan.weights.items()}
    for name, factors in loras.items():
        key = f"{canonical(name)}.weight"
        if ".experts." in key:
            if plan.has_packed_experts:
                raise refusal(reference, f"it adapts {name!r}, but quantized experts cannot be adapted", MERGE_IT)
        elif key.startswith("layers.") and (shape := (len(factors.lora_b), factors.lora_a.shape[1])) != shapes.get(key):
            found = f"the shape {shapes[key]}" if key in shapes else "no such layer"
            cause = f"it adapts {name!r} with the shape {shape}, but the model has {found}"
            raise refusal(reference, cause, "Serve the model that it was trained on")
