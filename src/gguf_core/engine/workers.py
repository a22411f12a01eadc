"""Every worker must serve the file that the head was given, also on another machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.plugins import load_general_plugins

from gguf_core.errors import refusal
from gguf_core.nodes import Recipe, fingerprint, is_on_this_machine, read_recipe, restore_snapshot
from gguf_core.snapshot import snapshot_files


class _Snapshots:
    """Restores the snapshots wherever it is unpickled. vLLM has no hook in a worker before it reads the tokenizer."""

    def __init__(self, recipes: Mapping[str, Recipe], token: str | bool | None) -> None:
        self.recipes, self.token = recipes, token

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for folder, recipe in self.recipes.items():
            if not is_on_this_machine(Path(folder), recipe):
                load_general_plugins()  # the extensions take part in a snapshot
                restore_snapshot(Path(folder), recipe, self.token)


def attach_recipes(config: Any) -> None:
    """Send along with the engine's config how to build each snapshot that it names."""
    model, drafter = config.model_config, getattr(config.speculative_config, "draft_model_config", None)
    folders = [model.model, model.tokenizer, *([drafter.model] if drafter else [])]
    recipes = {folder: recipe for folder in folders if (recipe := read_recipe(folder))}
    if model.model in recipes:
        config.quant_config.snapshots = _Snapshots(recipes, model.hf_token)


def require_same_files(source: Mapping[str, Any]) -> None:
    """Compare with the other ranks, all of which must call this. Without Ray, each node was configured by itself."""
    world = get_world_group()
    if world.world_size == 1:
        return
    model, additions = snapshot_files(source)
    seen = [""] * world.world_size
    own = fingerprint([model, *(files for _, files in additions.values())])
    torch.distributed.all_gather_object(seen, own, group=world.cpu_group)
    if others := [rank for rank, theirs in enumerate(seen) if theirs != seen[0]]:
        cause = f"rank {others[0]} sees another file than rank 0 does"
        raise refusal(model.path, cause, "Start again, with the same file on every node")
