"""Rules that choose launch settings from the card and the shape. Nothing is tuned at run time.

The figures are microseconds for Q4_K on an H100. Other cards take the same rules, scaled by their own properties.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gguf_kernels.device import MAX_PROGRAMS, Card
from gguf_kernels.formats import Format
from gguf_kernels.layout import Layout, Slab
from gguf_kernels.product.tiling import Tiling

REGISTER_FILE, RESIDENT_WARPS, RESERVED_SHARED_BYTES = 65536, 48, 1024
"""Of one multiprocessor, on every card from sm_80 on. Each program has the reserved bytes on top of its own."""
FEWEST_STEPS = 4
MATVEC_TOKENS = 4


class Split(NamedTuple):
    programs: int
    shares_tiles: bool = True
    """Whether the work may be cut inside a tile, which needs scratch."""


def _has_floats(layout: Layout) -> bool:
    return any(slab.format.is_float for slab in layout.slabs)


def _size(card: Card, layout: Layout) -> float:
    """Thousands of weights for each multiprocessor. 4096 x 4096 on an H100 is 127."""
    return layout.experts * layout.rows * layout.width / card.multiprocessors / 1000


def _is_tiny(card: Card, layout: Layout) -> bool:
    """Large tiles would leave most of the card idle."""
    return _size(card, layout) < 20


@cache
def token_tiles(card: Card, layout: Layout) -> tuple[int, ...]:
    """The tile sizes for which a layer's `gguf_matmul` is compiled."""
    if not card.ptx:
        return (16, 64)
    if _has_floats(layout) or _is_tiny(card, layout):
        return (8, 16, 32)
    if not card.is_hopper or layout.experts > 1:
        return (8, 16, 32, 64)
    return (8, 16, 32, 64, 128, 256) if _size(card, layout) >= 180 else (8, 16, 32, 64, 128)


def token_tile(card: Card, layout: Layout, tokens: int) -> int:
    tiles = token_tiles(card, layout)
    tile = next((tile for tile in tiles if tile >= tokens), tiles[-1])
    # A tile of 256 does 12% more in the same time, which does not pay for a half that stays empty.
    return 128 if tile == 256 and -tokens % 256 >= 128 and tokens < 768 else tile


@cache
def _suits_matvec(card: Card, layout: Layout) -> bool:
    """Its whole rows divide unevenly. Where decoding is the limit and not memory, that may cost more than a launch."""
    rows_each = layout.rows / card.multiprocessors
    surplus = -rows_each % _matvec_tiling(card, layout).rows * layout.width
    is_narrow = any(slab.format.block_bytes * 8 < 4.5 * slab.format.block_size for slab in layout.slabs)
    return card.ptx and not _has_floats(layout) and not (is_narrow and surplus > 75_000)


def dense_token_tile(card: Card, layout: Layout, tokens: int) -> int:
    uses_matvec = tokens <= MATVEC_TOKENS and _suits_matvec(card, layout)
    return MATVEC_TOKENS if uses_matvec else token_tile(card, layout, tokens)


def routed_token_tile(card: Card, layout: Layout, pairs_per_expert: float) -> int:
    """Large enough that few experts need a second tile, which would decode their weights again."""
    return token_tile(card, layout, int(pairs_per_expert + 2 * pairs_per_expert**0.5))


@cache
def fused_token_limit(card: Card, layout: Layout) -> int:
    """Dequantizing moves 2.6 bytes a weight once, and the fused loop loses a share of every token's arithmetic."""
    outruns_mma = card.capability in range(100, 120)  # a B200's dense GEMM has tensor cores that `mma` cannot reach
    if not card.ptx or _has_floats(layout) or outruns_mma:
        return 64
    if _is_tiny(card, layout):
        return 256
    factor = 1.5 if card.is_hopper else 3
    if 256 in token_tiles(card, layout):  # the fewer the rows, the more it costs to reorder and to add up
        factor = max(factor, 7 * layout.rows / (layout.rows + 5000))
    return round(card.flops_per_byte * factor / 128 + 0.5) * 128


def _is_light(entry: Format) -> bool:
    """Whether a thread has registers for four rows' words, and for the next step's."""
    return sum(max(32, bits) for bits in entry.planes) + entry.block_bits <= 224


def _warp_tiling(entry: Format, tokens: int, size: float, routed: bool) -> Tiling:
    if entry.is_float or tokens > 16:
        return Tiling("warp", 64, tokens, 4, registers=255 if entry.is_float or tokens > 32 else 128)
    if not _is_light(entry):
        return Tiling("warp", 64, tokens, 4, prefetch=1)
    # Warps of 32 rows share the activations' loads: 38.8 against 40.3 at 34816 x 5120, 6.8 against 6.4 at 2048 x 4096.
    if tokens == 8 or routed:
        return Tiling("warp", 64, tokens, 2 if size >= 100 else 4, prefetch=1)
    return Tiling("warp", 128 if size >= 300 else 64, tokens, 4)


def _warpgroup_tiling(light: bool, tokens: int, size: float, routed: bool) -> Tiling:
    if routed:
        if tokens == 64 and light:
            return Tiling("warpgroup", 128, 64, 4, registers=255)
        return Tiling("warpgroup", 64, tokens, 4, registers=128 if tokens == 32 or light else 168)
    if tokens <= 64 and not (light and size >= 600):
        return Tiling("tma", 64, tokens, 4, registers=128)
    return {
        32: Tiling("tma", 128, 32, 4, registers=168),
        64: Tiling("tma", 128, 64, 8, registers=128),
        # A lone program on a multiprocessor does better without TMA's barriers: 55 against 60 at 5120 x 17408.
        128: Tiling("warpgroup", 128, 128, 8, registers=255),
        256: Tiling("tma", 128, 256, 8, registers=255, prefetch=3, streams=True),
    }[tokens]


@cache
def uses_warpgroups(card: Card, layout: Layout, tile: int) -> bool:
    """`wgmma` needs a launch to reorder the activations, which small layers do not earn back."""
    size = _size(card, layout)
    return card.is_hopper and not _has_floats(layout) and tile >= (32 if size >= 600 else 64 if size >= 90 else 128)


def _matvec_tiling(card: Card, layout: Layout) -> Tiling:
    """The fewest rows with which all programs run at once."""
    rows_each = layout.rows / card.multiprocessors
    rows = 8 if rows_each <= 24 else 16 if rows_each <= 48 else 32
    warps = 8 if rows_each <= 64 and layout.width >= 3072 else 4
    return Tiling("matvec", rows, MATVEC_TOKENS, warps, registers=128 if rows == 32 else 80)


def tiling(card: Card, layout: Layout, slab: Slab, tile: int, routed: bool) -> Tiling:
    if not card.ptx:
        return Tiling("portable", 64, tile, 4)
    if tile == MATVEC_TOKENS:
        choice = _matvec_tiling(card, layout)
    elif uses_warpgroups(card, layout, tile):
        # Slabs run side by side, and programs of two sizes would leave gaps that the larger ones do not fit.
        light = all(_is_light(each.format) for each in layout.slabs)
        choice = _warpgroup_tiling(light, tile, _size(card, layout), routed)
    else:
        choice = _warp_tiling(slab.format, tile, _size(card, layout), routed)
    return replace(choice, overlap=True) if card.overlaps_launches else replace(choice, prefetch=0)


@cache
def summing_slice(matmul: Tiling) -> Tiling:
    """The share of a tile that one program of `gguf_sum_parts` takes."""
    return Tiling("portable", matmul.rows, 8, 4, overlap=matmul.overlap)


def resident_programs(card: Card, warps: int, registers: int, shared_bytes: int) -> int:
    """How many programs of a compiled kernel fill the card.

    An even grid must be exactly this large. If it leaves room, the next launch starts early in whatever gaps there
    are, and some multiprocessors end up with far more of it than others: 44 against 36 at 34816 x 5120.
    """
    by_registers = REGISTER_FILE // 4 // (32 * -(-registers // 8) * 8) * 4 // warps
    by_memory = (card.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
    limits = by_registers, by_memory, RESIDENT_WARPS // warps, MAX_PROGRAMS // card.multiprocessors
    return card.multiprocessors * max(1, min(*limits, 16))


@cache
def split(tiles: int, steps: int, tile: int, room: int, routed: bool) -> Split:
    """Fill the `room`, but give no program so few steps that adding up its part costs more than computing it.

    If `routed`, `tiles` is only the most that there can be.
    """
    if tiles * steps * room >= 1 << 31:  # too many for `sharers`
        return Split(room, shares_tiles=False)
    may_share = routed and steps > (1 if tile <= 16 else 2) * FEWEST_STEPS
    if routed and tiles >= room:
        return Split(room, may_share)
    parts = max(1, min(room // tiles, steps // FEWEST_STEPS))
    aligned_steps = -(-tiles // room) * -(-steps // parts)
    # A program that crosses from one tile to the next starts its pipeline twice, and stores two parts.
    crossing = (1 if tile <= 32 else tile / 32 + 0.25) * (2 if parts == 1 else 1)
    if max(tiles * steps / room, FEWEST_STEPS) + crossing < aligned_steps:
        return Split(room)
    return Split(tiles * parts, shares_tiles=parts > 1 or may_share)
