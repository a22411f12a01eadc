"""The Markdown in which benchmarks give their figures."""

from collections.abc import Iterable


def markdown_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
