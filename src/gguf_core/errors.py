"""The one error that this package raises for input it cannot serve."""

from os import PathLike


class GGUFError(ValueError):
    """A file cannot be served. The message names the file, the cause and the remedy."""


def refusal(path: str | PathLike[str], cause: str, remedy: str) -> GGUFError:
    """Build the error in the form that every refusal shares."""
    return GGUFError(f"{path}: {cause}. {remedy}.")
