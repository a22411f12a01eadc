"""Rules that choose launch settings from the card and the shape. Nothing is tuned at run time.

The figures are microseconds for Q4_K on an H100. Other cards take the same rules, scaled by their own properties.
"""

from dataclasses import replace
from functools import cache

from gguf_kernels.device import MAX_PROGRAMS, Card
from gguf_kernels.formats import Format
from gguf_kernels.layout import Layout, Slab
from gguf_kernels.product.launch import Launch
from gguf_kernels.product.tiling import Tiling

REGISTER_FILE = 65536


def _has_floats(layout: Layout) -> bool:
    return any(slab.format.is_float for slab in layout.slabs)


def _size(card: Card, layout: Layout) -> float:
    """Thousands of weights for each multiprocessor. 4096 x 4096 on an H100 is 127."""
    return layout.rows * layout.width / card.multiprocessors / 1000


def token_tiles(card: Card, layout: Layout) -> tuple[int, ...]:
    """The tile sizes that a layer is compiled for."""
    if not card.ptx:
        return (16, 64)
    if _has_floats(layout):
        return (8, 16, 32)
    if not card.is_hopper or layout.experts > 1:
        return (8, 16, 32, 64)
    return (8, 16, 32, 64, 128, 256) if _size(card, layout) >= 180 else (8, 16, 32, 64, 128)


def token_tile(card: Card, layout: Layout, tokens: int) -> int:
    tiles = token_tiles(card, layout)
    tile = next((tile for tile in tiles if tile >= tokens), tiles[-1])
    # A tile of 256 does 12% more in the same time, which does not pay for a half that stays empty.
    return 128 if tile == 256 and -tokens % 256 >= 128 and tokens < 1024 else tile


def routed_token_tile(card: Card, layout: Layout, pairs_per_expert: float) -> int:
    """Large enough that few experts need a second tile, which would decode their weights again."""
    return token_tile(card, layout, int(pairs_per_expert + 2 * pairs_per_expert**0.5))


def fused_token_limit(card: Card, layout: Layout) -> int:
    """Dequantizing moves 2.6 bytes a weight once, and the fused loop loses a share of every token's arithmetic."""
    if (
        not card.ptx or _has_floats(layout) or card.capability in range(100, 120)
    ):  # `mma` is a fraction of a B200's rate
        return 64
    return round(card.flops_per_byte * (6 if 256 in token_tiles(card, layout) else 3) / 128 + 0.5) * 128


def _is_light(entry: Format) -> bool:
    """Whether a thread has registers for four rows' words, and for the next step's."""
    return sum(max(32, bits) for bits in entry.planes) + entry.block_bits <= 224


def _warp_tiling(entry: Format, tokens: int, size: float) -> Tiling:
    if entry.is_float:
        return Tiling("warp", 64, tokens, 4, 255)
    if tokens > 16:
        return Tiling("warp", 64, tokens, 4, 128 if tokens == 32 else 168)
    # Two warps of 32 rows share the activations' loads: 38.3 against 41.0 at 34816 x 5120, 8.7 against 7.4 at 4096².
    if _is_light(entry) and size >= 150:
        return Tiling("warp", 64, tokens, 2, 128 if tokens == 8 else 168, prefetch=2)
    return Tiling("warp", 64, tokens, 4, 96 if tokens == 8 else 128, prefetch=2)


def _warpgroup_tiling(entry: Format, tokens: int, routed: bool) -> Tiling:
    loop = "warpgroup" if routed else "tma"
    if tokens <= 64:
        return Tiling(loop, 64, tokens, 4, 128 if tokens == 32 or _is_light(entry) else 168)
    if tokens == 256:
        return Tiling(loop, 128, 256, 8, 255)
    # A lone program on a multiprocessor does better without TMA's barriers: 54 against 63 at 5120 x 17408.
    return Tiling("warpgroup", 128, 128, 8, 255)


def _tiling(card: Card, layout: Layout, entry: Format, tokens: int, routed: bool) -> Tiling:
    """All slabs of a layer get the same kind of loop, since they share its activations."""
    if not card.ptx:
        return Tiling("portable", 64, tokens, 4, 255)
    size = _size(card, layout) * layout.experts
    # `wgmma` needs a launch to reorder the activations, which small layers do not earn back.
    if card.is_hopper and not _has_floats(layout) and tokens >= (32 if size >= 600 else 64 if size >= 90 else 128):
        tiling = _warpgroup_tiling(entry, tokens, routed)
    else:
        tiling = _warp_tiling(entry, tokens, size)
    return replace(tiling, overlap=True) if card.overlaps_launches else replace(tiling, prefetch=0)


def _resident_programs(card: Card, tiling: Tiling) -> int:
    by_registers = REGISTER_FILE // (32 * tiling.warps * -(-tiling.registers // 8) * 8)
    by_memory = (card.shared_bytes + 1024) // (tiling.stages * tiling.tokens * 256 + 1152)
    return min(card.multiprocessors * min(by_registers, by_memory), MAX_PROGRAMS)


def _launch(card: Card, tiling: Tiling, slab: Slab, token_tiles: int, routed: bool) -> Launch:
    """Fill the card, but give no program so few steps that adding up its part costs more than computing it."""
    tiles, room = -(-slab.rows // tiling.rows) * token_tiles, _resident_programs(card, tiling)
    fewest_steps = 4 if tiling.tokens <= 16 else 8
    even = max(1, min(room, tiles * slab.steps // fewest_steps))
    if tiles >= room:
        idle_steps = -tiles % room / room * slab.steps
        if routed:
            return Launch(tiling, room, shares_tiles=slab.steps > fewest_steps)
        return Launch(tiling, tiles, shares_tiles=False) if idle_steps <= fewest_steps + 2 else Launch(tiling, room)
    # A program whose share lies within one tile starts its pipeline once, and hands in one part.
    parts = max(count for count in range(1, max(1, even // tiles) + 1) if slab.steps % count == 0)
    if tiles * parts >= 0.7 * even:
        return Launch(tiling, tiles * parts, shares_tiles=parts > 1 or (routed and slab.steps > fewest_steps))
    return Launch(tiling, even)


@cache
def launches(card: Card, key: str, tile: int, token_tiles: int, routed: bool = False) -> tuple[Launch, ...]:
    """For each slab of the layout named `key`. If `routed`, `token_tiles` is the most that there can be."""
    layout = Layout.named(key)
    return tuple(
        _launch(card, _tiling(card, layout, slab.format, tile, routed), slab, token_tiles, routed)
        for slab in layout.slabs
    )
