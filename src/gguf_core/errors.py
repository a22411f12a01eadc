"""The error that this package raises for input it cannot serve."""

from os import PathLike


class GGUFError(ValueError):
    """A file cannot be served. The message names the file, the cause and the remedy."""


class HubError(GGUFError):
    """The Hub did not give what was asked for, which says nothing about the file itself."""


def refusal(path: str | PathLike[str], cause: str, remedy: str, kind: type[GGUFError] = GGUFError) -> GGUFError:
    """Build the error in the form that every refusal shares."""
    return kind(f"{path}: {cause}. {remedy}.")
