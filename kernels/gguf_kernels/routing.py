"""The two ends of a routed layer: sorting (token, expert) pairs into tiles, and adding each token's results up.

Routes are int32: the number of tiles, then for each tile its expert and its pairs, padded with -1.
"""

import torch
import triton
import triton.language as tl

from gguf_kernels.device import card_of
from gguf_kernels.primitives import await_inputs

CHUNKS = (32, 128, 512)
"""Pairs that one program sorts."""
SUM_COLUMNS = 1024


@triton.jit
def _held_experts(Ids: tl.tensor, Map: tl.tensor, pair: tl.tensor, live: tl.tensor, known: int) -> tl.tensor:
    """Each pair's expert among those held, or -1."""
    expert = tl.load(Ids + pair, mask=live, other=-1)
    valid = (expert >= 0) & (expert < known)
    return (tl.where(valid, expert, -1) if Map is None else tl.load(Map + expert, mask=valid, other=-1)).to(tl.int32)


@triton.jit
def _clear(Routes: tl.tensor, size: int, CHUNK: tl.constexpr) -> None:
    for start in range(tl.program_id(0) * CHUNK * 8, size, tl.num_programs(0) * CHUNK * 8):
        at = start + tl.arange(0, CHUNK * 8)
        tl.store(Routes + at, -1, mask=at < size)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit(do_not_specialize=["pairs", "known", "size"], do_not_specialize_on_alignment=["Ids", "Map"])
def gguf_count(
    Ids: tl.tensor,
    Map: tl.tensor,
    Routes: tl.tensor,
    Counts: tl.tensor,
    pairs: int,
    known: int,
    size: int,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """How often each chunk of pairs names each expert."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(OVERLAP)
    expert = _held_experts(Ids, Map, pair, pair < pairs, known)
    counts = tl.histogram(tl.maximum(expert, 0), BINS, mask=expert >= 0)
    tl.store(Counts + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)
    _clear(Routes, size, CHUNK)


@triton.jit(do_not_specialize=["pairs", "known", "size", "tile"], do_not_specialize_on_alignment=["Ids", "Map"])
def gguf_route(
    Ids: tl.tensor,
    Map: tl.tensor,
    Routes: tl.tensor,
    Counts: tl.tensor,
    pairs: int,
    known: int,
    size: int,
    tile: int,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each expert's pairs keep their order, so that every run adds up alike. One chunk needs no counts."""
    chunk, place = tl.program_id(0), tl.arange(0, CHUNK)
    await_inputs(OVERLAP)
    expert = _held_experts(Ids, Map, chunk * CHUNK + place, chunk * CHUNK + place < pairs, known)
    if Counts is None:
        _clear(Routes, size, CHUNK)
    keys = tl.sort(tl.where(expert >= 0, expert, BINS) * CHUNK + place)
    expert, pair, held = keys // CHUNK, chunk * CHUNK + keys % CHUNK, keys < BINS * CHUNK
    is_first = tl.gather(expert, tl.maximum(place - 1, 0), 0) != expert
    rank = place - tl.associative_scan(tl.where(is_first, place, 0), 0, _larger)
    if Counts is None:
        tiles = (held & (rank % tile == 0)).to(tl.int32)
        own_tile = tl.cumsum(tiles) - 1
        tl.debug_barrier()
    else:
        totals, earlier = tl.zeros((16, BINS), tl.int32), tl.zeros((16, BINS), tl.int32)
        for first in range(0, tl.num_programs(0), 16):
            other = first + tl.arange(0, 16)[:, None]
            counts = tl.load(Counts + other * BINS + tl.arange(0, BINS), mask=other < tl.num_programs(0), other=0)
            totals += counts
            earlier += tl.where(other < chunk, counts, 0)
        rank += tl.gather(tl.sum(earlier, 0), expert % BINS, 0)
        tiles = tl.cdiv(tl.sum(totals, 0), tile)
        own_tile = tl.gather(tl.cumsum(tiles) - tiles, expert % BINS, 0) + rank // tile
    route = Routes + 1 + own_tile * (tile + 1)
    tl.store(route, expert, mask=held & (rank % tile == 0))
    tl.store(route + 1 + rank % tile, pair, mask=held)
    tl.store(Routes, tl.sum(tiles), mask=chunk == 0)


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
        result = tl.load(Results + pair * width + column, mask=column < width)
        total += tl.where(_held_experts(Ids, Map, pair, True, known) >= 0, result * tl.load(Weights + pair), 0.0)
    tl.store(Out + token * width + column, total, mask=column < width)


def most_tiles(pairs: int, experts: int, tile: int) -> int:
    return min(pairs, pairs // tile + experts)


def route(ids: torch.Tensor, expert_map: torch.Tensor | None, known: int, experts: int, tile: int) -> torch.Tensor:
    """The router knows `known` experts, of which `experts` are held."""
    card = card_of(ids.device)
    pairs, bins = ids.numel(), max(128, triton.next_power_of_2(experts))
    routes = ids.new_empty(1 + most_tiles(pairs, experts, tile) * (tile + 1))
    chunk = next((size for size in CHUNKS if size >= pairs), CHUNKS[-1])
    chunks = triton.cdiv(pairs, chunk)
    counts = ids.new_empty(chunks, bins) if chunks > 1 else None
    arguments, constants = (
        (ids, expert_map, routes, counts, pairs, known, len(routes)),
        (bins, chunk, card.overlaps_launches),
    )
    if chunks > 1:
        gguf_count[(chunks,)](*arguments, *constants, **card.early_start)
    gguf_route[(chunks,)](*arguments, tile, *constants, **card.early_start)
    return routes


def combine(
    results: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    known: int,
    weights: torch.Tensor,
    out: torch.Tensor,
) -> None:
    card = card_of(ids.device)
    gguf_combine[(len(out), triton.cdiv(out.shape[1], SUM_COLUMNS))](
        *(results, ids, expert_map, weights, out, out.shape[1], known, ids.shape[1], SUM_COLUMNS),
        card.overlaps_launches,
        **card.early_start,
    )
