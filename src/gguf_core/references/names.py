"""What a file's name says: its quantization, and which model it is of."""

import re
from dataclasses import dataclass
from pathlib import Path

from gguf_core.files import without_part_number

DEFAULT_QUANT = "Q4_K_M"
QUANT = re.compile(
    r"(?<![a-z0-9])(?P<dynamic>UD-)?"
    r"(?:(?P<kind>[IT]?Q)(?P<bits>\d)(?P<variant>(?:_(?:K|NL|X{0,2}[SML]|\d))*)"
    r"|(?:BF|FP?)(?P<float>16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?:[^\W_]|(?<=\d)\.(?=\d))+")  # the dot of Llama-3.1 does not end a word
_SAYS_NOTHING = frozenset({"gguf", "i1", "imat", "imatrix", "mmproj", "model", "mtp"})
# Where a variant lies among those with its number of bits, from the smallest file to the largest.
_VARIANTS = ("XXS", "XS", "NL", "0", "S", "K", "M", "L", "XL", "XXL", "1")


@dataclass(frozen=True)
class Name:
    """One file, or the first part that is there of a split one."""

    path: Path
    text: str
    """The path below the folder that was searched, without a part number."""
    quant: str | None
    words: frozenset[str]
    """What is left without the quantization. Quants of one model have the same."""

    @classmethod
    def of(cls, path: Path, folder: Path) -> "Name":
        text = without_part_number(path).relative_to(folder).as_posix()
        quants = [match[0].upper() for match in QUANT.finditer(text)]
        words = frozenset(_WORD.findall(QUANT.sub(" ", text).lower())) - _SAYS_NOTHING
        return cls(path, text, quants[-1] if quants else None, words)

    def contains(self, tag: str) -> bool:
        """Whether `tag` stands whole in the name: Q4_K does not in Q4_K_M, nor F16 in BF16."""
        return re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", self.text, re.IGNORECASE) is not None


def precision(quant: str | None) -> float:
    """Orders quantizations by size: the nominal bits, and a fraction for the variant."""
    match = QUANT.fullmatch(quant or "")
    if match is None:
        return 15  # a file without a label is mostly the unquantized one
    if match["float"]:
        return int(match["float"]) + match[0].startswith("B") / 2  # activations are bf16, so BF16 loses nothing
    variant = (match["variant"] or "_0").rpartition("_")[2]
    place = _VARIANTS.index(variant) if variant in _VARIANTS else 0
    nudge = 0.1 * bool(match["dynamic"]) - 0.5 * (match["kind"] != "Q")  # UD files are a little larger, IQ smaller
    return int(match["bits"] or 4) + (place + nudge) / len(_VARIANTS)


def distance(quant: str | None, target: str | None) -> tuple[float, float]:
    """Sorts the nearest to `target` first, and of two as near the finer."""
    own, wanted = precision(quant), precision(target)
    return round(abs(own - wanted), 6), -own
