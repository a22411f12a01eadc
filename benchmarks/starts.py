"""How long it takes to get from a reference to a running model. Each row stands beside its target.

python -m benchmarks.starts [--load qwen35-27b | FILE]
"""

import argparse
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import synthetic
from gguf_core.files import open_model
from gguf_core.header import read_header
from gguf_core.plan import plan_model
from gguf_core.references import find_model
from gguf_core.snapshot import build_snapshot
from tools import llama_cpp

_RUNS = 5
_TINY = synthetic.Shape("qwen3", 2, 256, 256, 2, 1, 128, 1000)
_REGISTRATION = """
import sys, time
from vllm.engine.arg_utils import EngineArgs
arguments = EngineArgs(model=sys.argv[1])
start = time.perf_counter()
from gguf_core.plugin import register
register()
from gguf_core.engine.claiming import names_gguf_model
assert not names_gguf_model(arguments) and not names_gguf_model(arguments)  # once for each wrapped method
print(time.perf_counter() - start)
"""


class Row(NamedTuple):
    what: str
    measured: float
    target: float
    unit: str


def best_time(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    times = []
    for _ in range(_RUNS):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def python(*arguments: object, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def commands(scratch: Path) -> Iterator[Row]:
    """Whole processes, with the interpreter's start. The first leaves the bytecode that an install would have."""
    vocabulary = read_header(llama_cpp.source() / "models" / "ggml-vocab-gemma-4.gguf").metadata
    tokenizer = {key: vocabulary[key] for key in vocabulary if key.startswith("tokenizer.")}
    file = scratch / "gemma-4-vocabulary.gguf"
    synthetic.write(dataclasses.replace(_TINY, vocabulary=len(tokenizer["tokenizer.ggml.tokens"])), file, tokenizer)

    def run(command: str, cache: str) -> str:
        return python("-m", "gguf_core.cli", command, file, VLLM_CACHE_ROOT=cache, PYTHONDONTWRITEBYTECODE="")

    yield Row("`inspect`, with Gemma 4's vocabulary", best_time(lambda: run("inspect", str(scratch))), 0.5, "s")
    yield Row("Building its snapshot", best_time(lambda: run("prepare", tempfile.mkdtemp(dir=scratch))), 3, "s")
    run("prepare", str(scratch))
    yield Row("Finding it again", best_time(lambda: run("prepare", str(scratch))), 0.3, "s")


def registration(scratch: Path) -> Iterator[Row]:
    (checkpoint := scratch / "checkpoint").mkdir()
    (checkpoint / "model.safetensors").touch()
    seconds = float(python("-c", _REGISTRATION, checkpoint, VLLM_PLUGINS="").split()[-1])
    yield Row("Registration, for a model that is not a GGUF", 1000 * seconds, 50, "ms")


def growth(scratch: Path) -> Iterator[Row]:
    def tensors(factor: int) -> Callable[[], object]:
        synthetic.write(dataclasses.replace(_TINY, layers=40 * factor), file := scratch / f"tensors{factor}.gguf")
        return lambda: plan_model(open_model(file))

    def tokens(factor: int) -> Callable[[], object]:
        synthetic.write(dataclasses.replace(_TINY, vocabulary=25000 * factor), file := scratch / f"words{factor}.gguf")
        return lambda: build_snapshot(open_model(file), Path(tempfile.mkdtemp(dir=scratch)))

    def files(factor: int) -> Callable[[], object]:
        (folder := scratch / f"files{factor}").mkdir()
        synthetic.write(_TINY, folder / "m-Q4_K_M.gguf")
        for index in range(300 * factor):
            (folder / f"m{index}-Q8_0.gguf").symlink_to("m-Q4_K_M.gguf")
        return lambda: find_model(f"{folder}:Q4_K_M")

    for prepare in (tensors, tokens, files):
        small, large = prepare(1), prepare(10)
        ratio = best_time(large, time.process_time) / best_time(small, time.process_time)
        yield Row(f"Ten times the {prepare.__name__}: processor time", ratio, 10, "x")
        yield Row(f"Ten times the {prepare.__name__}: Python's memory", _peak(large) / _peak(small), 10, "x")


def _peak(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def load(file: Path) -> Iterator[Row]:
    """vLLM's model, built and filled in this process. Compiling the kernels is left to the first, untimed load."""
    import torch
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model, get_model_loader

    from tools.ranks import one_process

    limits = {"max_model_len": 1024, "max_num_seqs": 4, "gdn_prefill_backend": "triton"}
    config = EngineArgs(model=str(file), skip_tokenizer_init=True, enforce_eager=True, **limits).create_engine_config()
    with one_process(config):
        before, samples, done = _private_bytes(), [], threading.Event()

        def sample() -> None:
            while not done.wait(0.2):
                samples.append(_private_bytes())

        threading.Thread(target=sample, daemon=True).start()
        model = get_model(vllm_config=config)  # which also brings the file into the page cache
        start = time.perf_counter()
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        seconds = time.perf_counter() - start
        done.set()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    yield Row(f"Loading {file.stem} onto {device}", seconds, 8, "s")
    yield Row("Private host memory that it adds", (max(samples, default=before) - before) / (1 << 30), 2, "GiB")


def _private_bytes() -> int:
    """Without the pages of mapped files, which belong to the page cache."""
    status = Path("/proc/self/status").read_text()
    if anonymous := re.search(r"^RssAnon:\s*(\d+)", status, re.M):
        return 1024 * int(anonymous[1])
    # Sandboxed kernels give only the slower account, mapping by mapping.
    return 1024 * sum(map(int, re.findall(r"^Anonymous:\s*(\d+)", Path("/proc/self/smaps").read_text(), re.M)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--load",
        type=synthetic.named_file,
        help=f"time only the load, of a file or of one of {', '.join(synthetic.MODELS)}",
    )
    file = parser.parse_args().load
    print("| What | Measured | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows = load(file) if file else (row for part in (commands, registration, growth) for row in part(scratch))
        for what, measured, target, unit in rows:
            print(f"| {what} | {measured:.3g} {unit}{', missed' * (measured > target)} | {target} {unit} |", flush=True)


if __name__ == "__main__":
    main()
