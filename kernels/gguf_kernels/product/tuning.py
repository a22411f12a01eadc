"""Rules that choose launch settings from the card and the shape. Nothing is tuned at run time."""

from functools import cache

from gguf_kernels.device import Card
from gguf_kernels.layout import Layout, Slab
from gguf_kernels.product.launch import Launch
from gguf_kernels.product.tiling import Tiling


def token_tiles(card: Card) -> tuple[int, ...]:
    if not card.ptx:
        return (16, 64)
    return (8, 16, 32, 64, 128) if card.is_hopper else (8, 16, 32, 64)


def token_tile(card: Card, tokens: int) -> int:
    tiles = token_tiles(card)
    return next((tile for tile in tiles if tile >= tokens), tiles[-1])


def fused_token_limit(card: Card, layout: Layout) -> int:
    return 256


def _tiling(card: Card, slab: Slab, tokens: int) -> Tiling:
    if not card.ptx:
        return Tiling("portable", 64, tokens, 4)
    if card.is_hopper and tokens > 32:
        return Tiling("warpgroup", 128, tokens, 8, overlap=True, prefetch=4)
    return Tiling("warp", 128, tokens, 4, overlap=card.overlaps_launches, prefetch=4 * card.overlaps_launches)


@cache
def launches(card: Card, slabs: tuple[Slab, ...], tokens: int, token_tiles: int) -> tuple[Launch, ...]:
    return tuple(Launch(_tiling(card, slab, tokens), 2 * card.multiprocessors) for slab in slabs)


def routed_token_tiles(card: Card) -> tuple[int, ...]:
    return tuple(tile for tile in token_tiles(card) if tile <= 64)


def routed_token_tile(card: Card, pairs_per_expert: float) -> int:
    return min(token_tile(card, int(2 * pairs_per_expert)), 64)


routed_launches = launches
