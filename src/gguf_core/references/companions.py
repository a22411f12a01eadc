"""The projector and the MTP sidecar that belong to a model: by header first, then by name and nearness."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from gguf_core.files import ModelFiles, Store
from gguf_core.header import Header
from gguf_core.references.choosing import Reader, gguf_files
from gguf_core.references.names import Name, distance, precision
from gguf_core.references.roles import ASSISTANT_SUFFIX, Role

logger = logging.getLogger(f"vllm.{__name__}")

Fits = Callable[[ModelFiles], bool]
_HINTS = {Role.PROJECTOR: "mmproj", Role.SIDECAR: "mtp"}


def find_projectors(store: Store, model: ModelFiles, fits: Fits) -> list[ModelFiles]:
    """The best precision of the projector that fits, or of each of several that their names do not decide between.

    Raises the error of a damaged one that is plainly the model's, unless a sound one is as plainly.
    """
    return _best(store, model, Role.PROJECTOR, fits, lambda name: (-precision(name.quant),))


def find_sidecars(store: Store, model: ModelFiles, fits: Fits | None = None) -> list[ModelFiles]:
    """Likewise, in the quantization that is nearest to the model's. Damaged ones are passed over."""
    quant = Name.of(model.path, model.path.parent).quant

    def has_its_outline(sidecar: Header) -> bool:
        return _outline(sidecar) == _outline(model)

    return _best(store, model, Role.SIDECAR, fits or has_its_outline, lambda name: distance(name.quant, quant))


def _best(
    store: Store, model: ModelFiles, role: Role, fits: Fits, order: Callable[[Name], tuple[float, ...]]
) -> list[ModelFiles]:
    """Only files with the role's hint in their own or their folder's name are read, since a header takes megabytes."""
    own_words, hint = Name.of(model.path, model.path.parent).words, _HINTS[role]
    ranked, damaged = [], []
    for steps, folder in enumerate(_folders_near(store, model.path.parent, hint)):
        paths = (path for path in gguf_files(store, folder, 0) if path not in model.parts)
        for name in (Name.of(p, folder) for p in paths if hint in p.name.lower() or folder.name.lower() == hint):
            rank, reader = (bool(name.words - own_words), -len(name.words & own_words), steps), Reader(store, role)
            ranked += [(rank, name, companion) for _, companion in reader.open_all([name]) if fits(companion)]
            damaged += [(rank, name, error) for error in reader.damage]
    first = min((rank for rank, _, _ in ranked), default=None)
    for rank, name, error in damaged:
        if role == Role.PROJECTOR and (first is None or rank < first) and _plainly_belongs(store, name, own_words):
            raise error
        logger.warning("Passing over %s", error)
    best: dict[frozenset[str], ModelFiles] = {}
    for rank, name, companion in sorted(ranked, key=lambda entry: order(entry[1])):
        if rank == first:
            best.setdefault(name.words, companion)
    return list(best.values())


def _plainly_belongs(store: Store, name: Name, own_words: frozenset[str]) -> bool:
    """Whether it is named after the model, or after none and no other model is near."""
    if name.words:
        return name.words <= own_words
    neighbours = (Name.of(path, path.parent) for path in gguf_files(store, name.path.parent, 1))
    return all(neighbour.words <= own_words for neighbour in neighbours)


def _folders_near(store: Store, home: Path, hint: str) -> Iterator[Path]:
    for folder in dict.fromkeys((home, home.parent)):
        yield folder
        yield from (below for below in store.list_folder(folder)[1] if below.name.lower() == hint and below != home)


def model_width(header: Header) -> object:
    return header.metadata.get(f"{header.architecture}.embedding_length")


def _outline(header: Header) -> tuple[object, ...]:
    embedding = header.tensors.get("token_embd.weight")
    width = header.metadata.get(f"{header.architecture}.embedding_length_out") or model_width(header)
    return header.architecture.removesuffix(ASSISTANT_SUFFIX), width, embedding and embedding.shape[0]
