"""Write the table of architectures in docs/models.md from the registries.

A row keeps the two cells that no registry has: its models, and the engines that it was checked in.
"""

import re
from pathlib import Path

from gguf_core.families import all_drafters, all_families
from gguf_mtp.families import DRAFTERS
from gguf_vision.towers import TOWERS

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_HEADING = "| `general.architecture` | Models | Text checked on | MTP | Vision |\n|---|---|---|---|---|\n"
_TABLE = re.compile(re.escape(_HEADING) + r"((?:\|.*\n)*)")


def updated(page: str) -> str:
    return _TABLE.sub(lambda table: _HEADING + _rows(table[1]), page)


def _rows(old: str) -> str:
    cells = ([cell.strip(" `") for cell in line.split("|")[1:4]] for line in old.splitlines())
    written = {architecture: rest for architecture, *rest in cells}
    assistants = {family.drafts_for: f"`{name}` sidecar" for name, family in all_drafters().items()}
    rows = []
    for name in sorted(all_families()):
        mtp = "yes" if name in DRAFTERS else assistants.get(name, "")
        vision = ", ".join(f"`{kind}`" for kind, tower in TOWERS.items() if name in tower.composites)
        rows.append((f"`{name}`", *written.get(name, ("", "not run in an engine")), mtp, vision))
    return "".join(f"| {' | '.join(row)} |\n".replace("  ", " ") for row in rows)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
