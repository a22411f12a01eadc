"""`vllm serve` in a process of its own, on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx
import psutil

NAME = "model"
GRAPHED_TOKENS = 2048
"""The largest step that our server has a CUDA graph for."""


@contextlib.contextmanager
def serving(
    model: str, flags: Sequence[str], log: Path, environment: Mapping[str, str]
) -> Iterator[tuple[str, psutil.Process]]:
    """Its address and its process, as soon as it answers."""
    with socket.create_server(("127.0.0.1", 0)) as reservation:
        port = reservation.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", NAME, "--disable-uvicorn-access-log"]
    url, root = f"http://127.0.0.1:{port}", Path(__file__).parents[1]
    with log.open("w") as output:
        process = subprocess.Popen(command, env={**os.environ, **environment}, stdout=output, stderr=output, cwd=root)
    try:
        with httpx.Client(trust_env=False) as http:
            while not _answers(http, url):
                if process.poll() is not None:
                    raise RuntimeError(
                        f"The server did not start: see {log}\n{log.read_text(errors='replace')[-3000:]}"
                    )
                time.sleep(0.1)
        yield url, psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def _answers(http: httpx.Client, url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get(f"{url}/health").is_success
    return False
