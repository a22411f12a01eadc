"""The one rule that picks a model from a folder or a Hub repository.

Names set the order and headers have the last word, so that of thirty quants only one is read.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from gguf_core.errors import GGUFError, HubError, refusal
from gguf_core.files import ModelFiles, Store, join_parts, without_part_number
from gguf_core.references.names import DEFAULT_QUANT, Name, distance
from gguf_core.references.roles import DRAFTER_ARCHITECTURES, Role, require_role, role_of

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM prints only its own loggers

_DEPTH = 2
_MOST_LISTED = 40


def gguf_files(store: Store, folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    """The GGUF files in `folder` and `depth` levels below it. A split file is listed once."""
    files, folders = store.list_folder(folder)
    firsts: dict[tuple[Path, bool], Path] = {}
    for path in filter(store.is_gguf, files):
        whole = without_part_number(path)
        firsts.setdefault((whole, whole == path), path)
    # Some publishers offer one file both whole and in parts.
    yield from (path for (whole, is_whole), path in firsts.items() if is_whole or (whole, True) not in firsts)
    for below in folders if depth else ():
        yield from gguf_files(store, below, depth - 1)


def choose_model(store: Store, folder: Path, tag: str | None, role: Role) -> ModelFiles:
    names = [Name.of(path, folder) for path in gguf_files(store, folder)]
    names = [name for name in names if not name.path.name.lower().startswith(DRAFTER_ARCHITECTURES)]
    if not names:
        raise refusal(folder, "there is no GGUF model here", "Check the name")
    reader = Reader(store, role)
    if tag:
        found = reader.open_all(name for name in names if name.quant == tag.upper())
        if not (found or reader.damage):
            found = reader.open_all(name for name in names if name.quant != tag.upper() and name.contains(tag))
    else:
        by_model = defaultdict(list)
        for name in names:
            by_model[name.words].append(name)
        found = [choice for quants in by_model.values() for choice in reader.open_nearest(quants)]

    if len(found) > 1:
        cause = f"there are several models here: {listed(name.path.relative_to(folder) for name, _ in found)}"
        raise refusal(folder, cause, f"Name one, as in {found[0][1].path}")
    if not found:
        if reader.damage:
            raise reader.damage[0]
        if not tag:
            require_role(reader.others[0], role)
        others = {other.path for other in reader.others}
        choices = sorted({name.quant or name.text for name in names if name.path not in others})
        remedy = f"Choose among {listed(choices)}" if choices else "Check the name"
        raise refusal(folder, f"no model here has the quantization {tag}", remedy)
    for error in reader.damage:
        logger.warning("Passing over %s", error)
    ((name, model),) = found
    if not tag and len(names) > 1:
        logger.info("Chose %s of the %d GGUF files in %s. For another, add :QUANT", name.text, len(names), folder)
    return model


def listed(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    more = f" and {len(texts) - _MOST_LISTED} more" if len(texts) > _MOST_LISTED else ""
    return ", ".join(texts[:_MOST_LISTED]) + more


class Reader:
    """Opens the files that have a role, and remembers why it passed over the rest."""

    def __init__(self, store: Store, role: Role) -> None:
        self.store, self.role = store, role
        self.damage: list[GGUFError] = []
        self.others: list[ModelFiles] = []

    def open_all(self, names: Iterable[Name]) -> list[tuple[Name, ModelFiles]]:
        found = []
        for name in names:
            try:
                model = join_parts(name.path, self.store)
            except HubError:
                raise
            except GGUFError as error:
                self.damage.append(error)
                continue
            if role_of(model) == self.role:
                found.append((name, model))
            else:
                self.others.append(model)
        return found

    def open_nearest(self, quants: list[Name]) -> list[tuple[Name, ModelFiles]]:
        """The sound file that is nearest to the default quantization, or all of them if several are as near."""
        by_distance, target = defaultdict(list), "F32" if self.role == Role.PROJECTOR else DEFAULT_QUANT
        for name in quants:
            by_distance[distance(name.quant, target)].append(name)
        return next(filter(None, (self.open_all(by_distance[key]) for key in sorted(by_distance))), [])
