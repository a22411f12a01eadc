"""What a worker on another machine needs: the head's files and snapshots, at the head's paths."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gguf_core.errors import refusal
from gguf_core.files import ModelFiles, join_parts
from gguf_core.overrides import Overrides
from gguf_core.references import HubOptions
from gguf_core.snapshot import RECIPE_FILE, build_snapshot, snapshot_files

Recipe = Mapping[str, Any]

_IN_HUB_CACHE = re.compile(r"(?P<cache>.*)/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/(?P<name>.+)")
_SAMPLE_BYTES = 256


def read_recipe(folder: str | Path) -> Recipe | None:
    """How this snapshot was built, or None if the folder is no snapshot."""
    path = Path(folder, RECIPE_FILE)
    return json.loads(path.read_text()) if path.is_file() else None


def is_on_this_machine(folder: Path, recipe: Recipe) -> bool:
    return folder.is_dir() and all(path.exists() for path in _paths(recipe))


def restore_snapshot(folder: Path, recipe: Recipe, token: str | bool | None = None) -> None:
    """Fetch the files that came from the Hub and are missing, and build the snapshot that the head has in `folder`."""
    for path in _paths(recipe):
        if not path.exists():
            _download(path, token)
    model, additions = snapshot_files(recipe["source"])
    overrides = Overrides(**recipe["overrides"])
    if build_snapshot(model, folder.parents[1], overrides, recipe["with_tokenizer"], additions) != folder:
        cause = "this node builds another snapshot of it than the head did"
        raise refusal(model.path, cause, "Install the same release of vllm-gguf-suite on every node")


def fingerprint(files: Iterable[ModelFiles]) -> str:
    """A hash of the headers and of a little of each tensor: two fine-tunes of one model can have the same header."""
    digest = hashlib.sha256()
    for model in files:
        digest.update(model.digest.encode())
        for tensor in model.tensors.values():
            with tensor.path.open("rb", buffering=0) as file:
                file.seek(tensor.offset + tensor.nbytes // 2)
                digest.update(file.read(min(_SAMPLE_BYTES, tensor.nbytes // 2)))
    return digest.hexdigest()


def _paths(recipe: Recipe) -> list[Path]:
    source = recipe["source"]
    return [Path(identity["file"]) for identity in (source, *source["additions"].values())]


def _download(path: Path, token: str | bool | None) -> None:
    """A path in the head's Hub cache says which repository and commit it is from."""
    if not (place := _IN_HUB_CACHE.fullmatch(str(path))):
        raise refusal(path, "this node does not have the file", "Put it at the same path on every node")
    from gguf_core.references.hub import open_repository

    options = HubOptions(place["commit"], token, place["cache"])
    store, top = open_repository(place["repo"].replace("--", "/"), options)
    store.download(join_parts(top / place["name"], store).parts)
