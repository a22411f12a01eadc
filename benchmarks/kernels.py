"""Time the kernels beside their rivals and their targets, and print Markdown tables.

python -m benchmarks.kernels [formats] [layers] [experts]

Each figure is the median of five replays of a CUDA graph that cycles through enough copies of the weight to keep it
out of L2. The rivals are cuBLAS on bf16 weights, Humming's int4 in groups of 32, and vLLM's bf16 fused MoE.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from benchmarks.layer_shapes import MODEL_LAYERS, OTHER_LAYERS, Layer
from benchmarks.tables import markdown_row
from gguf_kernels import Layout, PackedWeight, Segment, allocate, matmul, routed_experts
from tools.random_weights import BY_NAME, QUANTIZED, random_rows

Call = Callable[[], object]
FORMAT_SHAPE = (34816, 5120)
FORMAT_TOKENS = (1, 4, 16, 64, 512, 4096)
LAYER_TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 4096)
EXPERT_TOKENS = (1, 4, 16, 64, 4096)
EXPERT_TYPES = (("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("IQ3_S", "IQ4_XS"), ("MXFP4", "MXFP4"), ("Q8_0", "Q8_0"))
EXPERTS, TOP, EXPERT_WIDTH, EXPERT_HIDDEN = 256, 8, 2048, 512
L2_BEATING_BYTES = 200_000_000
STREAM_BYTES_PER_MICROSECOND = {"H100": 2.8e6, "H200": 3.4e6}
BF16 = torch.bfloat16


def microseconds(calls: Sequence[Call]) -> float:
    calls = list(calls) * max(1, 16 // len(calls))
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    calls[0]()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / len(calls)


def file_bytes(segments: Iterable[tuple[str, int]], width: int) -> int:
    return sum(rows * width // BY_NAME[name].block_size * BY_NAME[name].block_bytes for name, rows in segments)


@functools.cache
def stream_rate() -> float:
    """Bytes a microsecond: the figure for a card that has one, or 93% of its copy bandwidth."""
    for card, rate in STREAM_BYTES_PER_MICROSECOND.items():
        if card in torch.cuda.get_device_name():
            return rate
    source, target = torch.zeros(2, 1 << 28, dtype=torch.uint8, device="cuda")
    return 0.93 * 2 * len(source) / microseconds([lambda: target.copy_(source)])


def packed(segments: Sequence[tuple[str, int]], width: int, experts: int = 1) -> PackedWeight:
    layout = Layout(
        tuple(Segment(BY_NAME[name].type, rows) for name, rows in segments), (range(width),), BF16, None, experts
    )
    weight, row = PackedWeight(allocate(layout, "cuda"), layout), 0
    for name, rows in segments:
        weight.write(random_rows(BY_NAME[name], experts, rows, width, device="cuda"), row)
        row += rows
    return weight


def ours(layer: Layer) -> Callable[[torch.Tensor], torch.Tensor]:
    return functools.partial(matmul, weight=packed(layer.segments, layer.width))


def cublas(layer: Layer) -> Callable[[torch.Tensor], torch.Tensor]:
    dense = torch.randn(layer.rows, layer.width, dtype=BF16, device="cuda") / 20
    return lambda x: x @ dense.T


def humming(layer: Layer) -> Callable[[torch.Tensor], torch.Tensor]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    config = {"dtype": "uint4", "group_size": 32, "has_zero_point": True, "is_fp_zero_point": True}
    rival = HummingLayer(layer.rows, layer.width, config, pad_n_to_multiple=128, torch_dtype=BF16).cuda()
    rival.load_from_unquantized(torch.randn(layer.rows, layer.width, dtype=BF16, device="cuda") / 20)
    rival.transform()
    # Humming's own choice for each size. Left to itself it compiles its choices for all sizes, which takes minutes.
    return lambda x: rival(x, tuning_config=get_heuristics_config(rival.humming_config, shape_m=len(x)))


def times(make: Callable[[Layer], Any], layer: Layer, tokens: Iterable[int], once: bool = False) -> dict[int, float]:
    size = 2 * layer.rows * layer.width if make is cublas else file_bytes(layer.segments, layer.width)
    copies = [make(layer) for _ in range(1 if once else min(64, L2_BEATING_BYTES // size + 1))]
    result = {}
    for count in tokens:
        x = torch.randn(count, layer.width, dtype=BF16, device="cuda")
        if once:
            copies[0](x)
        else:
            result[count] = microseconds([functools.partial(copy, x) for copy in copies])
    return result


def rival_jobs(layer: Layer, tokens: Sequence[int]) -> list[tuple[Any, ...]]:
    jobs = (humming, layer, [n for n in tokens if n <= 256]), (cublas, layer, [n for n in tokens if n > 256])
    return [job for job in jobs if job[2]]


def target(layer: Layer, tokens: int, rival: float) -> float:
    """The most microseconds that a layer may take. Types below four bits are held to Q4_K's bytes."""
    q4_k_bytes = file_bytes([("Q4_K", layer.rows)], 256) * layer.width / 256
    nbytes = file_bytes(layer.segments, layer.width)
    small_batch = 4 + (nbytes if nbytes >= layer.rows * layer.width / 2 else q4_k_bytes) / stream_rate()
    if tokens <= 16:
        return small_batch
    if tokens <= 256:
        return rival if {name for name, _ in layer.segments} == {"Q4_K"} else max(1.25 * rival, 1.2 * small_batch)
    return rival * (1.15 if tokens <= 512 else 1.08)


def print_row(*cells: object) -> None:
    print(markdown_row(cells), flush=True)


def print_heading(title: str, tokens: Sequence[int]) -> None:
    print()
    print_row(title, *(f"{count:,}" for count in tokens))
    print_row("---", *["--:"] * len(tokens))


def against(spent: float, limit: float, rival: float | None = None) -> str:
    digits = 1 if limit < 100 else 0
    figure = f"{spent:.{digits}f}" if spent <= limit else f"**{spent:.{digits}f}**"
    return f"{figure} / {limit:.{digits}f}" + (f" ({rival:.{digits}f})" if rival else "")


def layer_table(title: str, layers: Sequence[Layer], tokens: Sequence[int]) -> None:
    own: dict[Layer, dict[int, float]] = {layer: {} for layer in layers}
    rivals: dict[tuple[int, int], dict[int, float]] = {(layer.rows, layer.width): {} for layer in layers}
    time.sleep(0.3)
    # Small batches go first. Large ones make the card lower its clock, which takes a while to come back.
    for counts in ([n for n in tokens if n <= 64], [n for n in tokens if n > 64]):
        for layer in layers:
            own[layer] |= times(ours, layer, counts)
            if counts[0] not in (rival := rivals[layer.rows, layer.width]):
                for job in rival_jobs(layer, counts):
                    rival |= times(*job)
            torch.cuda.empty_cache()
    print_heading(title, tokens)
    for layer in layers:
        rival = rivals[layer.rows, layer.width]
        cells = [
            against(spent, target(layer, n, rival[n]), rival[n] if n == 1 else None) for n, spent in own[layer].items()
        ]
        print_row(layer.name, *cells)


def expert_times(types: tuple[str, str], once: bool = False) -> dict[int, tuple[float, float]]:
    """Our time and the target at each batch size. Every call of a graph routes anew."""
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    first, second = [(types[0], 2 * EXPERT_HIDDEN)], [(types[1], EXPERT_WIDTH)]
    layers = [(packed(first, EXPERT_WIDTH, EXPERTS), packed(second, EXPERT_HIDDEN, EXPERTS)) for _ in range(2)]
    expert_bytes, result = file_bytes(first, EXPERT_WIDTH) + file_bytes(second, EXPERT_HIDDEN), {}
    time.sleep(0.3)  # for the clock to come back after the last large batch
    for count in EXPERT_TOKENS:
        x = torch.randn(count, EXPERT_WIDTH, dtype=BF16, device="cuda")
        weights, ids = torch.rand(1 if once else 16, count, EXPERTS, device="cuda").topk(TOP)
        ids = ids.int()
        calls = [functools.partial(routed_experts, x, ids[at], weights[at], *layers[at % 2]) for at in range(len(ids))]
        if count <= 64:
            limit = 12 + 1.17 * statistics.mean(len(choice.unique()) for choice in ids) * expert_bytes / stream_rate()
        else:
            dense = [
                torch.randn(EXPERTS, w.layout.rows, w.layout.width, dtype=BF16, device="cuda") / 20 for w in layers[0]
            ]
            limit = 1.3 * microseconds([functools.partial(fused_experts, x, *dense, weights[0], ids[0])])
        result[count] = microseconds(calls), limit
    return result


def _compile(job: tuple[Any, ...]) -> None:
    function, *arguments = job
    with torch.cuda.stream(torch.cuda.Stream()):
        function(*arguments, once=True)
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = ["formats", "layers", "experts"]
    parser.add_argument("tables", nargs="*", default=kinds, help=", ".join(kinds))
    parser.add_argument("--workers", type=int, default=4, help="processes that compile ahead, with about 5 GiB each")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(kinds):
        parser.error(f"there is no table {unknown.pop()}")
    formats = [Layer(entry.name, ((entry.name, FORMAT_SHAPE[0]),), FORMAT_SHAPE[1]) for entry in QUANTIZED]
    tables: list[tuple[str, str, Sequence[Layer], Sequence[int]]]
    tables = [("formats", "{} x {}".format(*FORMAT_SHAPE), formats, FORMAT_TOKENS)]
    tables += [("layers", "Layer", MODEL_LAYERS, LAYER_TOKENS), ("layers", "Other layer", OTHER_LAYERS, LAYER_TOKENS)]
    tables = [table for table in tables if table[0] in options.tables]

    jobs: list[tuple[Any, ...]] = [(expert_times, types) for types in EXPERT_TYPES if "experts" in options.tables]
    for _, _, layers, tokens in tables:
        shapes = {(layer.rows, layer.width): layer for layer in layers}
        jobs += [(times, *rival_jobs(layer, tokens)[0]) for layer in shapes.values()]
        jobs += [(times, ours, layer, tokens) for layer in layers]
    with multiprocessing.get_context("fork").Pool(options.workers) as pool:
        pool.map(_compile, jobs, chunksize=1)

    print(f"{torch.cuda.get_device_name()}. Microseconds / target by tokens, misses in bold, (Humming) at one token.")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _, title, layers, tokens in tables:
            layer_table(title, layers, tokens)
        if "experts" in options.tables:
            print_heading(f"{EXPERTS} experts, top {TOP}: gate and up, down", EXPERT_TOKENS)
            for types in EXPERT_TYPES:
                print_row(", ".join(types), *(against(*pair) for pair in expert_times(types).values()))


if __name__ == "__main__":
    main()
