"""From what the user typed to a model's files: a file, a folder or a Hub repository, with or without `:QUANT`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gguf_core.errors import HubError, refusal
from gguf_core.files import LOCAL, ModelFiles, Store, join_parts, open_model, starts_like_gguf
from gguf_core.references.choosing import choose_model, gguf_files, listed
from gguf_core.references.companions import find_projectors, find_sidecars
from gguf_core.references.roles import Role, mtp_file, require_role
from gguf_core.references.syntax import HubOptions, Reference

__all__ = ["CHECKPOINT_FILES", "TOKENIZER_FILES", "HubOptions", "Role", "Source", "find_model", "is_gguf_reference"]

CHECKPOINT_FILES = re.compile(r".*\.safetensors|pytorch_model.*\.bin|(consolidated|model).*\.(pt|pth|tensors)")
TOKENIZER_FILES = re.compile(r"tokenizer.*|tekken\.json|vocab\.json")
_DEFAULTS = HubOptions()


@dataclass(frozen=True)
class Source:
    """A model whose headers have been read. Its weights may still be on the Hub."""

    model: ModelFiles
    store: Store = LOCAL

    @property
    def is_local(self) -> bool:
        return self.store is LOCAL

    def projectors(self, fits: Callable[[ModelFiles], bool]) -> list[ModelFiles]:
        """The model's projector, among those that `fits` accepts; several if nothing decides between them."""
        return find_projectors(self.store, self.model, fits)

    def sidecars(self, fits: Callable[[ModelFiles], bool] | None = None) -> list[ModelFiles]:
        """Likewise its MTP sidecar, unless it has an MTP layer of its own. `fits` replaces the check of its outline."""
        return [] if mtp_file(self.model) else find_sidecars(self.store, self.model, fits)

    def download(self, projector: "Source | None" = None, sidecar: bool = False) -> ModelFiles:
        """The model on this machine. Its companions land where they lie in the repository."""
        if self.is_local:
            return self.model
        projectors = [projector.model] if projector and projector.store is self.store else []
        wanted = [self.model, *projectors, *(self.sidecars() if sidecar else ())]
        return open_model(self.store.download([part for files in wanted for part in files.parts])[0])


def is_gguf_reference(
    reference: str | os.PathLike[str], hub: HubOptions = _DEFAULTS, unless: re.Pattern[str] | None = CHECKPOINT_FILES
) -> bool:
    """Whether the user means a GGUF. A bare folder or repository does if it has one, and no file like `unless`."""
    parsed = Reference.parse(reference)
    if parsed.tag:
        return True
    if not parsed.is_folder:
        return parsed.path.suffix.lower() == ".gguf" or starts_like_gguf(parsed.path)

    def is_stock(store: Store, folder: Path) -> bool:
        return unless is not None and any(unless.fullmatch(path.name) for path in store.list_folder(folder)[0])

    if parsed.repo:
        from gguf_core.references.hub import cached_folder

        if (cached := cached_folder(parsed.repo, hub)) and is_stock(LOCAL, cached):
            return False  # a checkpoint that has been served before costs no request
    try:
        store, folder = _open(parsed, hub)
    except HubError:  # vLLM has its own ways to find a checkpoint, and its own messages
        return "gguf" in str(parsed.repo).lower()
    return not is_stock(store, folder) and any(gguf_files(store, folder))


def find_model(reference: str | os.PathLike[str], hub: HubOptions = _DEFAULTS, role: Role = Role.MODEL) -> Source:
    """Choose the files and read their headers, without downloading them."""
    if "://" in str(reference):
        raise refusal(reference, "a URL cannot be served", "Give a local path, or org/repo/path.gguf for the Hub")
    parsed = Reference.parse(reference)
    store, path = _open(parsed, hub)
    if parsed.is_folder:
        return Source(choose_model(store, path, parsed.tag, role), store)
    if parsed.tag:
        raise refusal(path, f"this is not a folder, so :{parsed.tag} chooses nothing", "Check the path")
    if parsed.repo and not store.exists(path):
        top = path.parents[len(parsed.path.parts) - 1]
        choices = listed(file.relative_to(top) for file in gguf_files(store, top)) or "no GGUF file"
        where = "the Hub cache" if store is LOCAL else "the repository"
        raise refusal(reference, f"{where} has no such file", f"It has {choices}")
    model = join_parts(path, store)
    require_role(model, role)
    return Source(model, store)


def _open(reference: Reference, hub: HubOptions) -> tuple[Store, Path]:
    if not reference.repo:
        return LOCAL, reference.path
    from gguf_core.references.hub import open_repository  # huggingface_hub takes longer to import than a header to read

    store, top = open_repository(reference.repo, hub)
    return store, top / reference.path
