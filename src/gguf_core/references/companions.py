"""The projector and the MTP sidecar that belong to a model: by header first, then by name and nearness."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from gguf_core.files import ModelFiles, Store
from gguf_core.header import Header
from gguf_core.references.choosing import Reader, gguf_files
from gguf_core.references.names import Name, distance, precision
from gguf_core.references.roles import Role

logger = logging.getLogger(f"vllm.{__name__}")


def find_projectors(store: Store, model: ModelFiles) -> list[ModelFiles]:
    """The best precision of the projector that fits, or of each of several that their names do not decide between."""

    def fits(projector: Header) -> bool:
        return bool(projector.metadata.get("clip.vision.projection_dim") == _width(model))

    return _best(store, model, Role.PROJECTOR, "mmproj", fits, lambda name: (-precision(name.quant),))


def find_sidecars(
    store: Store, model: ModelFiles, fits: Callable[[ModelFiles], bool] | None = None
) -> list[ModelFiles]:
    """Likewise, in the quantization that is nearest to the model's."""
    quant = Name.of(model.path, model.path.parent).quant

    def has_its_outline(sidecar: Header) -> bool:
        return _outline(sidecar) == _outline(model)

    return _best(store, model, Role.SIDECAR, "mtp", fits or has_its_outline, lambda name: distance(name.quant, quant))


def _best(
    store: Store,
    model: ModelFiles,
    role: Role,
    hint: str,
    fits: Callable[[ModelFiles], bool],
    order: Callable[[Name], tuple[float, ...]],
) -> list[ModelFiles]:
    """Only files with `hint` in their own or their folder's name are read, since a header takes megabytes."""
    own_words, reader = Name.of(model.path, model.path.parent).words, Reader(store, role)
    ranked = []
    for steps, folder in enumerate(_folders_near(store, model.path.parent, hint)):
        paths = (path for path in gguf_files(store, folder, 0) if path not in model.parts)
        names = (Name.of(path, folder) for path in paths if hint in path.name.lower() or folder.name.lower() == hint)
        for name, companion in reader.open_all(names):
            if fits(companion):
                rank = (bool(name.words - own_words), -len(name.words & own_words), steps)
                ranked.append((rank, name, companion))
    for error in reader.damage:
        logger.warning("Passing over %s", error)
    first = min((rank for rank, _, _ in ranked), default=None)
    best: dict[frozenset[str], ModelFiles] = {}
    for rank, name, companion in sorted(ranked, key=lambda entry: order(entry[1])):
        if rank == first:
            best.setdefault(name.words, companion)
    return list(best.values())


def _folders_near(store: Store, home: Path, hint: str) -> Iterator[Path]:
    for folder in dict.fromkeys((home, home.parent)):
        yield folder
        yield from (below for below in store.list_folder(folder)[1] if below.name.lower() == hint and below != home)


def _width(header: Header) -> object:
    return header.metadata.get(f"{header.metadata.get('general.architecture')}.embedding_length")


def _outline(header: Header) -> tuple[object, ...]:
    embedding = header.tensors.get("token_embd.weight")
    return header.metadata.get("general.architecture"), _width(header), embedding and embedding.shape
