"""Tokens a second through vLLM: a GGUF file on our kernels, beside its W4A16 rivals and the roofline.

python -m benchmarks.engine qwen3-8b [more models or files] [--sides ours humming] [--users 1 16]

All engines start at once, each in its own process, and then take turns on the device. They must fit on it together.
A rival has the file's shapes, and vLLM's dummy weights as int4 in groups of 128 with a bf16 head.

A side such as ours+mtp drafts three tokens a step. Random weights predict nothing, so vLLM is told to accept drafts at
random, such that a step yields 2.5 tokens on average: the acceptance is set, not measured. That needs a GPU.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.roofline import Device, Workload
from benchmarks.synthetic import MODELS, synthetic_file
from gguf_core.files import open_model
from gguf_core.plan import plan_model

_BACKENDS: dict[str, dict[str, str]] = {
    "ours": {},
    "humming": {"linear_backend": "humming", "moe_backend": "humming"},
    "w4a16": {},  # whichever kernels vLLM picks
}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head", r"re:.*\.(in_proj_(a|b|ba)|mlp\.gate|shared_expert_gate)$"],
}
_PROMPT_TOKENS, _FIRST_TOKENS, _REPEATS = 128, 4, 3
_GIB = 2**30
_MTP, _DRAFTS, _TOKENS_A_STEP = "+mtp", 3, 2.5
_SPECULATION = {
    "method": "mtp",
    "num_speculative_tokens": _DRAFTS,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": _TOKENS_A_STEP,
}


@dataclass
class Result:
    model: str
    side: str
    decode: dict[int, float] = field(default_factory=dict)
    """Tokens a second by the number of users, summed over them."""
    prefill: float | None = None
    file_bytes: int | None = None
    weight_bytes: int | None = None
    load_peak_bytes: int | None = None
    load_seconds: float | None = None
    step_cost: dict[int, float] = field(default_factory=dict)
    """The time of a step with drafts, in plain steps of the same side, by the number of users."""


def timed_tokens(side: str, options: argparse.Namespace) -> int:
    """With drafts, replies are longer, so that they take about as many steps and chance evens out."""
    return round(options.tokens * _TOKENS_A_STEP) if side.endswith(_MTP) else options.tokens


def engine_settings(file: Path, side: str, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    plan = plan_model(open_model(file))
    workload, most_users = Workload(plan), max(options.users)
    context = _PROMPT_TOKENS + _FIRST_TOKENS + timed_tokens(side, options)
    backend, step_tokens = side.removesuffix(_MTP), 1 + _DRAFTS * side.endswith(_MTP)
    length = max(options.prefill, context) + 256
    # Half as much again as is needed, since vLLM pads the pages of hybrid models.
    per_user = 1.5 * (step_tokens * workload.state_bytes + context * workload.kv_bytes_per_token)
    cache_bytes = (most_users + 2) * per_user + 2 * length * workload.kv_bytes_per_token
    source = {"model": str(file)}
    if backend != "ours":
        (scratch / "config.json").write_text(json.dumps(plan.config | {"quantization_config": _W4A16}))
        source = {"model": str(scratch), "load_format": "dummy"}
    return {
        **source,
        **_BACKENDS[backend],
        "speculative_config": _SPECULATION if side.endswith(_MTP) else None,
        "skip_tokenizer_init": True,
        "max_model_len": length,
        "max_num_seqs": most_users,
        "max_num_batched_tokens": max(options.prefill, 2048),
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": max(int(cache_bytes), 256 << 20),
        "gpu_memory_utilization": 0.05,  # given the cache's size, this is only the share that must be free at the start
        "gdn_prefill_backend": "triton",
        "compilation_config": {
            "cudagraph_capture_sizes": sorted({n * k for n in options.users for k in (1, step_tokens)})
        },
        **options.engine_args,
    }


@contextlib.contextmanager
def recording_the_load(result: Result) -> Iterator[None]:
    """vLLM resets torch's peak as soon as the model is loaded, so it has to be read inside that call.

    A drafter is a second load. Its embedding and head count in the peak only, since vLLM then swaps in the target's.
    """
    import torch
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model = BaseModelLoader.load_model

    def recorded(*args: Any, **kwargs: Any) -> Any:
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        model = load_model(*args, **kwargs)
        result.load_seconds = (result.load_seconds or 0) + time.perf_counter() - start
        if torch.cuda.is_available():
            held = result.weight_bytes or 0
            tables = sum(p.nbytes for name, p in model.named_parameters() if "embed_tok" in name or "lm_head" in name)
            result.weight_bytes = held + torch.cuda.memory_allocated() - before - (tables if held else 0)
            result.load_peak_bytes = held + torch.cuda.max_memory_allocated() - before
        return model

    BaseModelLoader.load_model = recorded
    try:
        yield
    finally:
        BaseModelLoader.load_model = load_model


def time_engine(llm: Any, options: argparse.Namespace, result: Result) -> None:
    from vllm import SamplingParams

    tokens, drafts = timed_tokens(result.side, options), result.side.endswith(_MTP)

    def seconds(users: int, prompt_tokens: int, new_tokens: int, repeats: int = _REPEATS) -> float:
        prompts = [
            {"prompt_token_ids": [(31 * user + 17 * index) % 997 for index in range(prompt_tokens)]}
            for user in range(users)
        ]
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            llm.generate(prompts, sampling, use_tqdm=False)
            times.append(time.perf_counter() - start)
        # Of runs with a random acceptance, the fastest would flatter.
        return statistics.mean(times) if drafts and new_tokens > _FIRST_TOKENS else min(times)

    for users in options.users:
        seconds(users, _PROMPT_TOKENS, 8 * _FIRST_TOKENS, repeats=1)  # warms up, also the batches that end a run
        # The difference between a short and a long reply leaves the prompts' time out.
        short, long = (seconds(users, _PROMPT_TOKENS, _FIRST_TOKENS + more) for more in (0, tokens))
        result.decode[users] = users * tokens / (long - short)
    if options.prefill:
        result.prefill = options.prefill / seconds(1, options.prefill, 1)
    if options.profile:
        with printing_the_kernels(f"{result.model}, {result.side}, {options.users[0]} at once, {tokens} tokens"):
            seconds(options.users[0], 1, tokens, repeats=1)


@contextlib.contextmanager
def printing_the_kernels(title: str) -> Iterator[None]:
    """The GPU's kernels by name and grid, which tells the head from the other matmuls."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        yield
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profiler.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    times = collections.defaultdict(list)
    for event in (event for event in events if event.get("cat") == "kernel"):
        times[f"{event['name']:.70} {event['args'].get('grid')}"].append(event["dur"])
    print(f"Kernels of {title}: milliseconds in all, calls, microseconds each")
    for name, calls in sorted(times.items(), key=lambda item: -sum(item[1]))[:30]:
        print(f"{sum(calls) / 1e3:9.1f} {len(calls):7} {statistics.mean(calls):8.1f}  {name}", flush=True)


def run_engine(file: Path, side: str, options: argparse.Namespace, parent: Connection) -> None:
    """Start, say so, and time the engine when the parent gives the word."""
    os.dup2(2, 1)  # vLLM's log stays out of the table
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the load must happen here to be recorded
    with parent:  # closing it tells the parent of a failure, even if this process then hangs
        from vllm import LLM

        result = Result(file.stem, side)
        if side.startswith("ours"):
            result.file_bytes = sum(part.stat().st_size for part in open_model(file).parts)
        with tempfile.TemporaryDirectory() as scratch, recording_the_load(result):
            llm = LLM(**engine_settings(file, side, options, Path(scratch)))
        parent.send("ready")
        parent.recv()
        time_engine(llm, options, result)
        parent.send(result)
        parent.recv()  # never comes: shutting down now would disturb the next engine's turn


def measure(files: list[Path], options: argparse.Namespace) -> Iterator[Result]:
    """An engine that fails prints its error, and yields a result without figures."""
    context = multiprocessing.get_context("spawn")
    engines = {}
    with contextlib.ExitStack() as stack:
        for file in files:
            for side in options.sides:
                engines[file, side], child_end = context.Pipe()
                process = context.Process(target=run_engine, args=(file, side, options, child_end))
                process.start()
                child_end.close()
                stack.callback(process.join)
                stack.callback(process.kill)
        for pipe in engines.values():
            with contextlib.suppress(EOFError):
                pipe.recv()
        for (file, side), pipe in engines.items():
            try:
                pipe.send("go")
                yield pipe.recv()
            except (EOFError, ConnectionError):
                yield Result(file.stem, side)


def roofline(file: Path, device: Device, options: argparse.Namespace) -> Result:
    workload, context = Workload(plan_model(open_model(file))), _PROMPT_TOKENS + options.tokens // 2
    decode = {users: workload.decode_rate(device, users, context) for users in options.users}
    return Result(file.stem, "roofline", decode, workload.prefill_rate(device))


def add_step_cost(result: Result, earlier: list[Result]) -> None:
    for plain in earlier:
        if (plain.model, plain.side + _MTP) == (result.model, result.side) and result.decode:
            result.step_cost = {n: _TOKENS_A_STEP * rate / result.decode[n] for n, rate in plain.decode.items()}


def table_row(result: Result, options: argparse.Namespace) -> str:
    rates = [*map(result.decode.get, options.users), result.prefill]
    cells = [result.model, result.side if result.decode else f"{result.side} (failed)"]
    cells += [f"{rate:,.0f}" if rate else "" for rate in rates]
    for column, cost in enumerate(result.step_cost.values(), 2):
        cells[column] += f" (a step: {cost:.2f}x)"
    weights = peak = ""
    if result.weight_bytes and result.load_peak_bytes:
        ratio = f" ({result.weight_bytes / result.file_bytes:.3f}x the file)" if result.file_bytes else ""
        weights = f"{result.weight_bytes / _GIB:.2f}{ratio}"
        peak = f"+{(result.load_peak_bytes - result.weight_bytes) / _GIB:.2f}"
    return _row([*cells, weights, peak, f"{result.load_seconds:.1f}" if result.load_seconds else ""])


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help=f"GGUF files, or any of {', '.join(MODELS)}")
    sides = [backend + ending for backend in _BACKENDS for ending in ("", _MTP)]
    parser.add_argument("--sides", nargs="+", choices=sides, default=["ours", "humming"])
    parser.add_argument("--users", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--tokens", type=int, default=128, help="timed tokens in each reply")
    parser.add_argument("--prefill", type=int, default=4096, help="tokens in the timed prompt; 0 for none")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="further arguments of LLM(), as JSON")
    parser.add_argument("--profile", action="store_true", help="also log where a GPU spends the first column's time")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    options.users, options.sides = sorted(set(options.users)), sorted(set(options.sides), key=sides.index)
    if options.users[0] < 1 or options.tokens < 1 or options.prefill < 0:
        parser.error("--users and --tokens must be at least 1, and --prefill at least 0")
    if missing := [model for model in options.models if model not in MODELS and not Path(model).is_file()]:
        parser.error(f"{missing[0]} is neither a file nor one of {', '.join(MODELS)}")
    return options


def main() -> int:
    options = _parse_arguments()
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(lambda m: synthetic_file(m) if m in MODELS else Path(m), dict.fromkeys(options.models)))
    crowds = [f"{users} user{'s' * (users > 1)}" for users in options.users]
    titles = ["Model", "Engine", *crowds, "Prefill", "Weights, GiB", "Load's peak, GiB", "Load, s"]
    print(_row(titles), _row(["---"] * len(titles)), sep="\n", flush=True)
    results: list[Result] = []
    for result in measure(files, options):
        add_step_cost(result, results)
        results.append(result)
        print(table_row(result, options), flush=True)
    device = Device.measure()
    for file in files:
        results.append(roofline(file, device, options))
        print(table_row(results[-1], options))
    print(f"\n{device.name}: {device.bytes_per_second / 1e12:.3g} TB/s, {device.flops / 1e12:.3g} TFLOP/s in bf16")
    if any(side.endswith(_MTP) for side in options.sides):
        print(f"{_MTP}: {_DRAFTS} drafts, with acceptance set to {_TOKENS_A_STEP} tokens a step, not measured")
    if options.json:
        options.json.write_text(json.dumps({"device": asdict(device), "results": list(map(asdict, results))}, indent=1))
    return 0 if all(result.decode for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
