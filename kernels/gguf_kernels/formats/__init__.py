"""The registry of block formats. A format listed here is in every kernel, test and benchmark."""

from gguf_kernels.formats import floats, grids, k_quants, legacy, levels, ternary
from gguf_kernels.formats.format import GROUP, Format

FORMATS: dict[int, Format] = {
    entry.type: entry for family in (floats, legacy, k_quants, levels, grids, ternary) for entry in family.FORMATS
}

__all__ = ["FORMATS", "GROUP", "Format"]
