"""Through `vllm serve`: the time from the command to the first token, and `vllm bench serve`, beside Humming.

python -m benchmarks.serving qwen3-8b [--clients 1 8] [--sides ours] [-- FLAGS OF vllm serve]

The rival loads a real checkpoint of the file's shapes. The cold starts run side by side, each with empty caches. The
warm ones take turns, with the files in the page cache. humming+graphs is given the CUDA graphs that are our default.
"""

import argparse
import contextlib
import itertools
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks import rivals
from benchmarks.servers import GRAPHED_TOKENS, NAME, serving
from benchmarks.synthetic import named_file

_HUMMING = ("--linear-backend", "humming")
_OUR_GRAPHS = ("--compilation-config", json.dumps({"max_prefill_cudagraph_capture_tokens": GRAPHED_TOKENS}))
SIDES = {"ours": (), "humming": _HUMMING, "humming+graphs": (*_HUMMING, *_OUR_GRAPHS)}
CLIENTS = (1, 8, 32, 128)
ROOMY = ("--max-num-seqs", "128", "--kv-cache-memory-bytes", "14G", "--gpu-memory-utilization", "0.2")
"""Three servers of an 8B fit on a card of 80 GB, and none has to make a request wait for memory."""
PROMPT_TOKENS, REPLY_TOKENS, SPREAD = 512, 128, 0.8
_CHECKPOINT = "checkpoint"
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HUMMING_CACHE_DIR", "CUDA_CACHE_PATH")
_COMPILED = re.compile(r"GGUF kernels were ready in ([\d.]+) s")


@contextlib.contextmanager
def _scratch(file: Path) -> Iterator[Path]:
    """A folder that holds the rival's checkpoint."""
    with tempfile.TemporaryDirectory() as name:
        (checkpoint := Path(name, _CHECKPOINT)).mkdir()
        rivals.write_int4_checkpoint(file, checkpoint)
        yield Path(name)


@contextlib.contextmanager
def _answering(
    file: Path, side: str, flags: Sequence[str], scratch: Path, caches: Sequence[str] = ()
) -> Iterator[tuple[str, float]]:
    """A server's address, and the seconds from its command to its first token. Its `caches` lie in `scratch`."""
    model, start = file.resolve() if side == "ours" else scratch / _CHECKPOINT, time.perf_counter()
    flags = ["--max-model-len", "2048", *SIDES[side], *flags]
    environment = {name: str(scratch / side / name) for name in caches}
    with serving(str(model), flags, scratch / f"{side}.log", environment) as (url, _):
        body = {"model": NAME, "prompt": [5, 6, 7], "max_tokens": 1}
        httpx.post(f"{url}/v1/completions", json=body, timeout=None, trust_env=False).raise_for_status()
        yield url, time.perf_counter() - start


def _under_load(url: str, tokenizer: Path, clients: int, seed: int) -> dict[str, float]:
    """`vllm bench serve`, in this process, since importing vLLM takes longer than a run."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    requests = 4 * clients + 4
    flags = f"--base-url {url} --model {NAME} --dataset-name random --ignore-eos --temperature 0 --disable-tqdm"
    flags += f" --random-input-len {PROMPT_TOKENS} --random-output-len {REPLY_TOKENS} --random-range-ratio {SPREAD}"
    flags += f" --num-prompts {requests} --max-concurrency {clients} --seed {seed}"
    serve.add_cli_args(parser := FlexibleArgumentParser())
    with contextlib.redirect_stdout(sys.stderr):
        found = serve.main(parser.parse_args([*flags.split(), "--tokenizer", str(tokenizer)]))
    if found["completed"] != requests:
        raise RuntimeError(f"{url} answered {found['completed']} of {requests} requests")
    return {name: round(found[name], 2) for name in ("output_throughput", "p99_itl_ms", "p99_tpot_ms", "p99_ttft_ms")}


def time_starts(file: Path, sides: Sequence[str], flags: Sequence[str]) -> dict[str, dict[str, float]]:
    def seconds(side: str) -> float:
        with _answering(file, side, flags, scratch, _CACHES) as (_, taken):
            return taken

    def cold(side: str) -> dict[str, float]:
        taken, log = seconds(side), (scratch / f"{side}.log").read_text(errors="replace")
        return {"cold_seconds": taken, "compile_seconds": sum(map(float, _COMPILED.findall(log)))}

    with _scratch(file) as scratch, ThreadPoolExecutor() as pool:
        found = dict(zip(sides, pool.map(cold, sides), strict=True))
        return {side: found[side] | {"warm_seconds": seconds(side)} for side in sides}


def time_clients(file: Path, sides: Sequence[str], clients: Sequence[int], flags: Sequence[str]) -> dict[str, Any]:
    """By side, and by the number of clients."""
    found = {side: dict[int, Any]() for side in sides}
    with _scratch(file) as scratch, contextlib.ExitStack() as servers, ThreadPoolExecutor() as pool:
        started = pool.map(servers.enter_context, [_answering(file, side, flags, scratch) for side in sides])
        urls = {side: url for side, (url, _) in zip(sides, started, strict=True)}
        for url in urls.values():
            _under_load(url, scratch / _CHECKPOINT, min(8, max(clients)), seed=0)  # for vLLM's late kernels
        for count, side in itertools.product(clients, sides):
            found[side][count] = _under_load(urls[side], scratch / _CHECKPOINT, count, seed=count)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=named_file, help="a GGUF file without experts, or the name of a synthetic one")
    parser.add_argument("flags", nargs="*", default=ROOMY, help=f"for vllm serve, in place of {' '.join(ROOMY)}")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--clients", nargs="+", type=int, default=CLIENTS)
    options = parser.parse_intermixed_args()
    starts = time_starts(options.model, options.sides, options.flags)
    clients = time_clients(options.model, options.sides, options.clients, options.flags)
    print(json.dumps({side: starts[side] | {"clients": clients[side]} for side in options.sides}, indent=1))


if __name__ == "__main__":
    main()
