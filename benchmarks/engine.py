"""Tokens a second through vLLM: a GGUF file on our kernels, beside its W4A16 rivals and the roofline.

python -m benchmarks.engine qwen3-8b [more models or files] [--sides ours humming] [--users 1 16]

Each engine has its own process. As many as fit on the device start together, and then take turns on it.
A rival has the file's shapes and random weights: int4 in groups of 128 with a bf16 head, or bf16 throughout.

A side such as ours+mtp drafts three tokens a step. Random weights predict nothing, so vLLM is told to accept drafts at
random, such that a step yields 2.5 tokens on average: the acceptance is set, not measured. That needs a GPU.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import rivals, stepping
from benchmarks.children import Child
from benchmarks.roofline import Device, Workload, free_bytes
from benchmarks.servers import GRAPHED_TOKENS
from benchmarks.synthetic import MODELS, named_file
from benchmarks.tables import markdown_row
from gguf_core.files import open_model
from gguf_core.memory import dense_bytes
from gguf_core.plan import plan_model

_GIB = 2**30
_WORKING_BYTES = 3 * _GIB  # of an engine, beside its weights and its cache
_MTP, _DRAFTS, _TOKENS_A_STEP = "+mtp", 3, 2.5
_SPECULATION = {
    "method": "mtp",
    "num_speculative_tokens": _DRAFTS,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": _TOKENS_A_STEP,
}


@dataclass(frozen=True)
class Options:
    users: Sequence[int]
    tokens: int = 128
    """Timed steps for each number of users."""
    prefill: int = 4096
    engine_args: dict[str, Any] = field(default_factory=dict)
    profile: Path | None = None


@dataclass
class Result:
    model: str
    side: str
    decode: dict[int, float] = field(default_factory=dict)
    """Tokens a second by the number of users, summed over them."""
    prefill: float | None = None
    file_bytes: int | None = None
    weight_bytes: int | None = None
    step_bytes: int | None = None
    """Of the file, what a step of one user reads."""
    distinct_experts: float | None = None
    """That a layer uses in one step of `stepping.ROUTED_USERS`."""
    load_peak_bytes: int | None = None
    load_seconds: float | None = None
    step_cost: dict[int, float] = field(default_factory=dict)
    """The time of a step with drafts, in plain steps of the same side, by the number of users."""
    profiles: dict[str, list[stepping.Share]] = field(default_factory=dict)
    """By the number of users, and for "prefill"."""


class Engine(NamedTuple):
    file: Path
    side: str

    @property
    def step_tokens(self) -> int:
        return 1 + _DRAFTS * self.side.endswith(_MTP)

    @property
    def file_bytes(self) -> int:
        return sum(part.stat().st_size for part in open_model(self.file).parts)

    @property
    def weight_bytes(self) -> int:
        if not self.side.startswith("bf16"):
            return self.file_bytes
        return dense_bytes(open_model(self.file))

    def context(self, options: Options) -> int:
        """The most that a user can reach, with room for the steps taken while the other prompts are read."""
        return stepping.PROMPT_TOKENS + self.step_tokens * (options.tokens + 4 * stepping.WARM_STEPS)

    def cache_bytes(self, options: Options) -> int:
        workload = Workload(open_model(self.file))
        # A hybrid model's page for attention is as large as a third of its state.
        per_user = (self.step_tokens + 0.5) * workload.state_bytes + workload.cache_bytes(self.context(options))
        needed = (max(options.users) + 1) * per_user + 2 * options.prefill * workload.cache_bytes(1)
        return max(int(1.1 * needed), 256 << 20)


def engine_settings(engine: Engine, options: Options, scratch: Path) -> dict[str, Any]:
    file, side = engine
    backend = side.removesuffix(_MTP)
    source = {"model": str(file)}
    graphed = {n * k for n in options.users for k in (1, engine.step_tokens)}
    graphed |= {options.prefill} if 0 < options.prefill <= GRAPHED_TOKENS else set()
    if backend != "ours":
        rivals.write_config(file, backend, scratch)
        source = {"model": str(scratch), "load_format": "dummy", **rivals.BACKENDS[backend]}
    return {
        **source,
        "speculative_config": _SPECULATION if side.endswith(_MTP) else None,
        "skip_tokenizer_init": True,
        "max_model_len": max(options.prefill, engine.context(options)) + 256,
        "max_num_seqs": max(options.users),
        "max_num_batched_tokens": max(options.prefill, 2048),
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": engine.cache_bytes(options),
        "gpu_memory_utilization": 0.05,  # given the cache's size, this is only the share that must be free at the start
        "gdn_prefill_backend": "triton",
        "compilation_config": {"cudagraph_capture_sizes": sorted(graphed)},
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


def time_engine(llm: Any, options: Options, result: Result) -> None:
    tokens_a_step = _TOKENS_A_STEP if result.side.endswith(_MTP) else 1
    for users in options.users:
        result.decode[users] = users * tokens_a_step / stepping.step_seconds(llm, users, options.tokens)
    if options.prefill:
        result.prefill = options.prefill / stepping.prefill_seconds(llm, options.prefill)


def profile_engine(llm: Any, options: Options, result: Result, folder: Path) -> None:
    def record(column: object, work: Callable[[], None], steps: int) -> None:
        name = f"{result.model}-{result.side}-{column}"
        shares = result.profiles[str(column)] = stepping.profile(work, steps, folder / f"{name}.json")
        print(f"A step of {name}: calls, microseconds, idle microseconds before them")
        for kernel, calls, microseconds, idle in shares[:20]:
            print(f"{calls:7.1f} {microseconds:9.1f} {idle:8.1f}  {kernel}", flush=True)

    folder.mkdir(parents=True, exist_ok=True)
    for users in options.users:
        with stepping.decoding(llm, users) as take:
            record(users, lambda: take(stepping.PROFILED_STEPS), stepping.PROFILED_STEPS)
    if options.prefill:
        record("prefill", lambda: stepping.prefill(llm, options.prefill), 1)


def run_engine(engine: Engine, options: Options, parent: Connection) -> None:
    """Start, and later time the engine, each when the parent gives the word."""
    from vllm import LLM

    result = Result(engine.file.stem, engine.side)
    result.file_bytes = engine.file_bytes if engine.side.startswith("ours") else None
    parent.recv()
    with tempfile.TemporaryDirectory() as scratch, recording_the_load(result):
        llm = LLM(**engine_settings(engine, options, Path(scratch)))
    if not engine.side.startswith("ours"):
        llm.apply_model(rivals.randomize)
    parent.send("ready")
    parent.recv()
    time_engine(llm, options, result)
    if options.profile:
        profile_engine(llm, options, result, options.profile)
    if plan_model(open_model(engine.file)).experts and options.prefill:
        result.distinct_experts = stepping.distinct_experts(llm)
    parent.send(result)
    parent.recv()  # never comes: shutting down now would disturb the next engine's turn


def waves(sizes: dict[Engine, int], room: int) -> list[list[Engine]]:
    """Groups of engines that fit into `room` together."""
    groups: list[list[Engine]] = []
    for engine in sorted(sizes, key=lambda engine: -sizes[engine]):
        if group := next((group for group in groups if sum(map(sizes.__getitem__, [*group, engine])) <= room), None):
            group.append(engine)
        else:
            groups.append([engine])
    return groups


def measure(engines: list[Engine], options: Options) -> Iterator[Result]:
    """An engine that fails prints its error, and yields a result without figures."""
    sizes = {engine: engine.weight_bytes + engine.cache_bytes(options) + _WORKING_BYTES for engine in engines}
    with contextlib.ExitStack() as stack:
        children = {engine: stack.enter_context(Child(run_engine, engine, options)) for engine in engines}
        for wave in waves(sizes, free_bytes()):
            for engine in wave:
                with contextlib.suppress(ConnectionError):
                    children[engine].pipe.send("start")
            for engine in wave:
                with contextlib.suppress(EOFError, ConnectionError):
                    children[engine].pipe.recv()
            for engine in wave:
                try:
                    children[engine].pipe.send("time")
                    yield children[engine].pipe.recv()
                except (EOFError, ConnectionError):
                    yield Result(engine.file.stem, engine.side)
            for engine in wave:
                children[engine].stop()


def roofline(file: Path, device: Device, options: Options) -> Result:
    workload, context = Workload(open_model(file)), stepping.PROMPT_TOKENS + options.tokens // 2
    decode = {users: workload.decode_rate(device, users, context) for users in options.users}
    return Result(
        file.stem, "roofline", decode, workload.prefill_rate(device), step_bytes=round(workload.weight_bytes(1))
    )


def add_step_cost(result: Result, results: list[Result]) -> None:
    for plain in results:
        if (plain.model, plain.side + _MTP) == (result.model, result.side) and result.decode:
            result.step_cost = {n: _TOKENS_A_STEP * rate / result.decode[n] for n, rate in plain.decode.items()}


def table_row(result: Result, options: Options) -> str:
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
    return markdown_row([*cells, weights, peak, f"{result.load_seconds:.1f}" if result.load_seconds else ""])


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="+", type=named_file, help=f"GGUF files, or any of {', '.join(MODELS)}, as NAME[:MIX]"
    )
    sides = [backend + ending for backend in ("ours", *rivals.BACKENDS) for ending in ("", _MTP)]
    parser.add_argument("--sides", nargs="+", choices=sides, default=["ours", "humming"])
    parser.add_argument("--users", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--tokens", type=int, default=128, help="timed steps for each number of users")
    parser.add_argument("--prefill", type=int, default=4096, help="tokens in the timed prompt; 0 for none")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="further arguments of LLM(), as JSON")
    parser.add_argument("--profile", type=Path, help="log where a GPU spends each step, and keep the traces here")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    options.users, options.sides = sorted(set(options.users)), sorted(set(options.sides), key=sides.index)
    if options.users[0] < 1 or options.tokens < 1 or options.prefill < 0:
        parser.error("--users and --tokens must be at least 1, and --prefill at least 0")
    return options


def main() -> int:
    arguments = _parse_arguments()
    options = Options(arguments.users, arguments.tokens, arguments.prefill, arguments.engine_args, arguments.profile)
    files, sides = list(dict.fromkeys(arguments.models)), arguments.sides
    crowds = [f"{users} user{'s' * (users > 1)}" for users in options.users]
    titles = ["Model", "Engine", *crowds, "Prefill", "Weights, GiB", "Load's peak, GiB", "Load, s"]
    results = []
    for result in measure([Engine(file, side) for file in files for side in sides], options):
        results.append(result)
        print(table_row(result, options), file=sys.stderr, flush=True)
    device = Device.measure()
    results += [roofline(file, device, options) for file in files]
    results.sort(key=lambda result: (result.model, [*sides, "roofline"].index(result.side)))
    print(markdown_row(titles), markdown_row(["---"] * len(titles)), sep="\n")
    for result in results:
        add_step_cost(result, results)
        print(table_row(result, options))
    print(f"\n{device.name}: {device.bytes_per_second / 1e12:.3g} TB/s, {device.flops / 1e12:.3g} TFLOP/s in bf16")
    if any(side.endswith(_MTP) for side in sides):
        print(f"{_MTP}: {_DRAFTS} drafts, with acceptance set to {_TOKENS_A_STEP} tokens a step, not measured")
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"device": asdict(device), "results": list(map(asdict, results))}, indent=1)
        )
    return 0 if all(result.decode for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
