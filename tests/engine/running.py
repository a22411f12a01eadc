"""Start real engines, each in a process of its own and small enough for a dozen to share a GPU.

GGUF_TEST_ENGINE_ARGS may hold a JSON object of further engine arguments, such as {"moe_backend": "triton"}.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tools.cache import ROOT

REPOSITORY = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
on_cpu = pytest.mark.skipif(ON_GPU, reason="a test of the CPU back end")
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # vLLM keeps there what it learns by inspecting model classes, which saves each later start an import.
    "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(ROOT / "vllm")),
}
TWO_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}
_TIMEOUT = 900
TEST_LIMITS = {
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.04,  # with the line above, only what must be free at the start
    "enforce_eager": None if ON_GPU else True,
}


def best_dtype(family):
    """float32 where the engine has it: not on a GPU, and not for gated delta nets."""
    return "bfloat16" if ON_GPU or family.startswith(("qwen35", "qwen3next")) else "float32"


def engine_arguments(**arguments):
    """An argument that is None is left to its default."""
    merged = TEST_LIMITS | json.loads(os.environ.get("GGUF_TEST_ENGINE_ARGS", "{}")) | arguments
    return {name: value for name, value in merged.items() if value is not None}


def probe(model, folder, env=(), script="scores", **arguments):
    """What a script in `probes/` finds in an `LLM` of this model, with the engine's "log"."""
    folder.mkdir(exist_ok=True)
    findings = folder / "findings.pt"
    settings = json.dumps(engine_arguments(model=str(model), **arguments))
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **dict(env)}
    with started(["-m", f"tests.engine.probes.{script}", settings, findings], folder, env) as (process, log):
        if process.wait(_TIMEOUT):
            pytest.fail(f"The engine ended with status {process.returncode}")
    return torch.load(findings) | {"log": log.read_text()}


def probe_steps(model, folder, steps=None, env=(), **arguments):
    """The findings of each step in `probes/steps.py` by its name. Without `steps` there is one, named "base"."""
    env = {"GGUF_TEST_STEPS": json.dumps(steps or {"base": ["base"]}, default=str), **dict(env)}
    return probe(model, folder, env, "steps", **arguments)


def side_by_side(*starts):
    """The results of these functions, each of which starts an engine. On a CPU they take turns."""
    with ThreadPoolExecutor(len(starts) if ON_GPU else 1) as pool:
        return list(pool.map(lambda start: start(), starts))


@dataclass
class Server:
    client: openai.OpenAI
    model: str
    log: Path

    def chat(self, messages, **settings):
        return self.client.chat.completions.create(model=self.model, messages=messages, temperature=0, **settings)

    def metric(self, name, **labels):
        """The one value under this name and these labels on the server's page of metrics."""
        with _get(str(self.client.base_url.join("/metrics"))) as page:
            samples = [s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples]
        (value,) = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
        return value


@contextlib.contextmanager
def serve(model, folder, env=(), **arguments):
    """`vllm serve` on the loopback interface."""
    port = free_port()
    with listening(serve_command(model, host="127.0.0.1", port=port, **arguments), port, folder, env) as server:
        yield server


@contextlib.contextmanager
def listening(command, port, folder, env=(), **launch):
    """The server that this command starts, once it answers."""
    with started(command, folder, env, **launch) as (process, log):
        deadline = time.monotonic() + _TIMEOUT
        while not _answers(f"http://127.0.0.1:{port}/health"):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail("The server did not start")
            time.sleep(0.5)
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
            yield Server(client, client.models.list().data[0].id, log)


def serve_command(model, **arguments):
    """The interpreter's arguments for `vllm serve`, which also work where the script is not on the path."""
    return ["-m", "vllm.entrypoints.cli.main", "serve", str(model), *engine_flags(**arguments)]


def engine_flags(**arguments):
    flags = []
    for name, value in engine_arguments(**arguments).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return flags


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reservation:
        return reservation.getsockname()[1]


def _get(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, None, 5)


def _answers(url):
    with contextlib.suppress(OSError), _get(url):
        return True
    return False


@contextlib.contextmanager
def started(command, folder, env=(), program=sys.executable, cwd=REPOSITORY):
    """Offline, in a process group of its own. pytest shows the end of the log if the test fails."""
    log = folder / "engine.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [program, *map(str, command)],
            cwd=cwd,
            env=os.environ | ENVIRONMENT | dict(env),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process, log
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"The end of {log}:", *(line[:300] for line in log.read_text().splitlines()[-120:]), sep="\n")
