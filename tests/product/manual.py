"""The pages of the manual, and the shell commands on them."""

import re

from tests.engine.running import REPOSITORY

README = REPOSITORY / "README.md"
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


def commands(page):
    """Without their comments. An indented line continues a command."""
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S))
    lines = re.sub(r"\\?\n +", " ", re.sub(r"(^| +)# .*", "", blocks, flags=re.M)).splitlines()
    return [line for line in lines if line]


def from_readme(start):
    """The shortest of the README's commands that start so."""
    return min((command for command in commands(README) if command.startswith(start)), key=len)
