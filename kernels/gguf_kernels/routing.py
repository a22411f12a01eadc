"""The two ends of a routed layer: sorting (token, expert) pairs into tiles, and adding each token's results up.

Routes are int32: the number of tiles, then for each tile its expert and its pairs, padded with -1.
"""

import torch
import triton
import triton.language as tl

from gguf_kernels.device import card_of
from gguf_kernels.primitives import await_inputs

SCAN_PAIRS = 1024
SUM_COLUMNS = 1024


@triton.jit
def _held_experts(Ids: tl.tensor, Map: tl.tensor, pair: tl.tensor, live: tl.tensor, known: int) -> tl.tensor:
    """Each pair's expert among those held, or -1."""
    expert = tl.load(Ids + pair, mask=live, other=-1)
    valid = (expert >= 0) & (expert < known)
    return (tl.where(valid, expert, -1) if Map is None else tl.load(Map + expert, mask=valid, other=-1)).to(tl.int32)


@triton.jit(do_not_specialize=["pairs", "known", "tile"], do_not_specialize_on_alignment=["Ids", "Map"])
def gguf_route(
    Ids: tl.tensor,
    Map: tl.tensor,
    Routes: tl.tensor,
    pairs: int,
    known: int,
    tile: int,
    BINS: tl.constexpr,
    SCAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program lists one expert's pairs, in their own order, so that every run adds up the same way."""
    expert, bins, scan = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, SCAN)
    await_inputs(OVERLAP)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, pairs, SCAN):
        held = _held_experts(Ids, Map, start + scan, start + scan < pairs, known)
        counts += tl.histogram(tl.maximum(held, 0), BINS, mask=held >= 0)
    before = tl.sum(tl.where(bins < expert, (counts + tile - 1) // tile, 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    tiles = tl.cdiv(count, tile)
    if expert == tl.num_programs(0) - 1:
        tl.store(Routes, before + tiles)
    if count > 0:
        mine = Routes + 1 + before * (tile + 1)
        listed = 0
        for start in range(0, pairs, SCAN):
            chosen = (_held_experts(Ids, Map, start + scan, start + scan < pairs, known) == expert).to(tl.int32)
            rank = listed + tl.cumsum(chosen) - 1
            route = mine + rank // tile * (tile + 1)
            tl.store(route + 1 + rank % tile, start + scan, mask=chosen == 1)
            tl.store(route, expert, mask=(chosen == 1) & (rank % tile == 0))
            listed += tl.sum(chosen)
        tl.store(mine + tiles + count + scan, -1, mask=count + scan < tiles * tile)


@triton.jit(do_not_specialize=["known"], do_not_specialize_on_alignment=["Ids", "Map", "Weights"])
def gguf_combine(
    Results: tl.tensor,
    Ids: tl.tensor,
    Map: tl.tensor,
    Weights: tl.tensor,
    Out: tl.tensor,
    width: int,
    known: int,
    TOP: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(OVERLAP)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP):
        pair = token * TOP + choice
        result = tl.load(Results + pair * width + column, mask=column < width).to(tl.float32)
        total += tl.where(_held_experts(Ids, Map, pair, True, known) >= 0, result * tl.load(Weights + pair), 0.0)
    tl.store(Out + token * width + column, total, mask=column < width)


def most_tiles(pairs: int, experts: int, tile: int) -> int:
    return min(pairs, pairs // tile + experts)


def route(ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int, tile: int) -> torch.Tensor:
    card, known = card_of(ids.device), experts if expert_map is None else len(expert_map)
    routes = torch.empty(1 + most_tiles(ids.numel(), experts, tile) * (tile + 1), dtype=torch.int32, device=ids.device)
    bins = max(64, triton.next_power_of_2(experts))
    scan = SCAN_PAIRS if tile > 16 else SCAN_PAIRS // 4
    gguf_route[(experts,)](
        ids, expert_map, routes, ids.numel(), known, tile, bins, scan, card.overlaps_launches, **card.early_start
    )
    return routes


def combine(
    results: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
    weights: torch.Tensor,
    out: torch.Tensor,
) -> None:
    card, known = card_of(ids.device), experts if expert_map is None else len(expert_map)
    gguf_combine[(len(out), triton.cdiv(out.shape[1], SUM_COLUMNS))](
        *(results, ids, expert_map, weights, out, out.shape[1], known, ids.shape[1], SUM_COLUMNS),
        card.overlaps_launches,
        **card.early_start,
    )
