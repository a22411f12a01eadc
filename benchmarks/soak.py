"""Put `vllm serve` under mixed load, and see that it ends with no error, no NaN, no late compilation and no growth.

python -m benchmarks.soak qwen35-27b [--seconds 300] [--clients 64] [--images] [-- FLAGS OF vllm serve]

Clients send prompts of random length, greedy and sampled, streamed or not, and hang up on some. The first fifth of the
time lets the allocators and caches fill. Memory is compared between then and the end, with the server idle at both.
"""

import argparse
import asyncio
import base64
import collections
import contextlib
import io
import json
import math
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.projector import TowerShape, write_projector
from benchmarks.servers import NAME, serving
from benchmarks.synthetic import MODELS, synthetic_file

_LONGEST_REPLY, _PATIENCE = 128, 900
# Reading the memory takes vLLM's development routes.
_ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
_GREEDY, _SAMPLED = {"temperature": 0}, {"temperature": 1, "top_p": 0.9, "top_k": 40}
_IMAGE_SIZES = ((32, 32), (224, 224), (336, 200), (97, 451), (512, 384), (640, 640))
_ALLOWED_GROWTH = {"GPU tensors": 0.01, "GPU memory reserved": 0.05, "Host memory": 0.05}
_LATE_KERNEL = re.compile(r"JIT compilation during inference: (\S+?)\.? ")


class Row(NamedTuple):
    what: str
    found: object
    passes: bool = True


class Meter:
    """vLLM mixes this into each worker."""

    def gpu_bytes(self) -> dict[str, int]:
        import torch

        return {"GPU tensors": torch.cuda.memory_allocated(), "GPU memory reserved": torch.cuda.memory_reserved()}


class Load:
    def __init__(self, http: httpx.AsyncClient, longest_prompt: int, images: bool) -> None:
        self.http, self.longest_prompt, self.random = http, longest_prompt, random.Random(0)
        self.images = [_image_url(size) for size in _IMAGE_SIZES] if images else []
        self.shared_prefix = self._tokens(longest_prompt)
        self.counts: collections.Counter[str] = collections.Counter()
        self.errors: list[str] = []

    async def run(self, clients: int, seconds: float) -> None:
        async def client(end: float) -> None:
            while time.monotonic() < end and len(self.errors) < clients:
                try:
                    await self._request()
                except (httpx.HTTPError, ValueError, KeyError) as error:
                    self.errors.append(repr(error))

        await asyncio.gather(*(client(time.monotonic() + seconds) for _ in range(clients)))

    async def _request(self) -> None:
        route, body = self._chat() if self.images and self.random.random() < 0.2 else self._completion()
        body |= {"model": NAME, "max_tokens": self.random.randint(1, _LONGEST_REPLY), "ignore_eos": True}
        body |= self.random.choice([_GREEDY, _SAMPLED])
        chance = self.random.random()
        if chance < 0.05:  # while it waits, or during its prompt
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stream(route, body), self.random.uniform(0, 0.2))
                return
            self.counts["dropped"] += 1
        elif chance < 0.15:
            await self._stream(route, body, patience=self.random.randint(1, 8))
        elif chance < 0.6:
            await self._stream(route, body)
        else:
            self._check(_parse((await self.http.post(route, json=body)).text), body)

    async def _stream(self, route: str, body: dict[str, Any], patience: float = math.inf) -> None:
        """Hang up after `patience` chunks."""
        streaming, chunk = body | {"stream": True, "stream_options": {"include_usage": True}}, {}
        async with self.http.stream("POST", route, json=streaming) as response:
            async for data in events(response):
                if data != "[DONE]":
                    chunk, patience = _parse(data), patience - 1
                    if not patience:
                        self.counts["dropped"] += 1
                        return
        self._check(chunk, body)

    def _check(self, reply: dict[str, Any], body: dict[str, Any]) -> None:
        usage = reply["usage"]
        if usage["completion_tokens"] != body["max_tokens"]:
            raise ValueError(f"{usage['completion_tokens']} tokens came, of {body['max_tokens']}")
        self.counts.update(answered=1, images="messages" in body, prompt=usage["prompt_tokens"], new=body["max_tokens"])

    def _completion(self) -> tuple[str, dict[str, Any]]:
        """Half of the lengths are spread evenly and half by their logarithm, so that short prompts are common too."""
        fraction = self.random.random()
        length = max(1, round(self.random.choice([self.longest_prompt * fraction, self.longest_prompt**fraction])))
        shared = self.random.choice([0, 0, self.random.randint(0, length)])
        prompt = self.shared_prefix[:shared] + self._tokens(length - shared)
        return "/v1/completions", {"prompt": prompt, "logprobs": self.random.choice([None, None, 2])}

    def _chat(self) -> tuple[str, dict[str, Any]]:
        urls = self.random.sample(self.images, self.random.randint(1, 2))
        content: list[Any] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        content.insert(0, {"type": "text", "text": f"Question {self.random.random()}: what is this?"})
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": content}]}

    def _tokens(self, count: int) -> list[int]:
        return self.random.choices(range(32, 256), k=count)  # which every vocabulary has


async def events(response: httpx.Response) -> AsyncIterator[str]:
    """The data of each server-sent event. `aiter_lines` would also cut at the Unicode line breaks in a reply's text."""
    pending = ""
    async for text in response.aiter_text():
        *whole, pending = (pending + text).split("\n\n")
        for event in whole:
            yield event.removeprefix("data: ")
    if pending:  # a refusal, which is no event
        yield pending


def _parse(text: str) -> dict[str, Any]:
    def reject(constant: str) -> None:
        raise ValueError(f"The reply holds {constant}")

    reply = json.loads(text, parse_constant=reject)
    if "error" in reply:
        raise ValueError(str(reply["error"]))
    return reply


def _image_url(size: tuple[int, int]) -> str:
    Image.effect_noise(size, 64).convert("RGB").save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


async def metrics(http: httpx.AsyncClient) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for sample in family.samples:
            totals[sample.name.removeprefix("vllm:")] += sample.value
    return dict(totals)


async def idle_memory(http: httpx.AsyncClient, server: psutil.Process) -> dict[str, int]:
    """Waits for the dropped requests to be let go. One that never is ends the run."""
    async with asyncio.timeout(60):
        while (found := await metrics(http))["num_requests_running"] + found["num_requests_waiting"]:
            await asyncio.sleep(0.5)
    workers = (await http.post("/collective_rpc", json={"method": "gpu_bytes"})).json()["results"]
    host = sum(process.memory_info().rss for process in (server, *server.children(recursive=True)))
    return {name: sum(worker[name] for worker in workers) for name in workers[0]} | {"Host memory": host}


async def soak(url: str, server: psutil.Process, log: Path, options: argparse.Namespace) -> list[Row]:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=_PATIENCE, limits=limits, trust_env=False) as http:
        load, started = Load(http, options.longest_prompt, options.images), log.stat().st_size
        await load.run(options.clients, options.seconds / 5)
        before = await idle_memory(http, server)
        await load.run(options.clients, options.seconds * 4 / 5)
        after, totals = await idle_memory(http, server), await metrics(http)

    counts, lines = load.counts, log.read_bytes()[started:].decode(errors="replace")
    errors = load.errors + [line for line in lines.splitlines() if re.search(r"\bERROR\b|Traceback", line)]
    late = sorted(set(_LATE_KERNEL.findall(lines)))
    ours = [name for name in late if "gguf_" in name]
    is_watched = not after["GPU tensors"] or "JIT monitor activated" in log.read_text(errors="replace")
    drafted, accepted = (totals.get(f"spec_decode_num_{kind}_tokens_total", 0) for kind in ("draft", "accepted"))
    corrupted = int(totals["corrupted_requests_total"])
    rows = [
        Row("Requests answered", counts["answered"], counts["answered"] > 0),
        Row("Of those, with images", counts["images"], bool(counts["images"]) == options.images),
        Row("Connections dropped", counts["dropped"], counts["dropped"] > 0),
        Row("Prompt tokens, new tokens", f"{counts['prompt']:,}, {counts['new']:,}"),
        Row("Tokens drafted, accepted", f"{drafted:,.0f}, {accepted:,.0f}", bool(drafted) == bool(options.drafts)),
        Row("Errors", f"{len(errors)}, the first: {errors[0]:.300}" if errors else 0, not errors),
        Row("Requests with NaN logits", corrupted, not corrupted),
        Row("Our kernels compiled late", (ours or 0) if is_watched else "not watched", is_watched and not ours),
        Row("vLLM's kernels compiled late", ", ".join(name for name in late if name not in ours) or 0),
    ]
    for name, growth in _ALLOWED_GROWTH.items():
        sizes = f"{before[name] >> 20:,} MiB, then {after[name] >> 20:,} MiB"
        rows.append(Row(name, sizes, after[name] <= before[name] * (1 + growth)))
    return rows


def reference_for(model: str, images: bool, scratch: Path) -> str:
    if model not in MODELS:
        return os.path.abspath(model) if os.path.exists(model) else model
    (path := scratch / "model.gguf").symlink_to(synthetic_file(model))
    if images:
        write_projector(TowerShape(MODELS[model].hidden), scratch / "mmproj-F16.gguf")
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a GGUF reference, or one of {', '.join(MODELS)}")
    parser.add_argument("flags", nargs="*", help="for vllm serve, after --")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--longest-prompt", type=int, default=4000, help="in tokens")
    parser.add_argument("--drafts", type=int, default=3, help="MTP's tokens a step, or 0 for a model without it")
    parser.add_argument("--images", action="store_true", help="a file needs its projector; Qwen3.5 shapes get one")
    parser.add_argument("--log", type=Path, help="the server's; by default a temporary file")
    options = parser.parse_intermixed_args()
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": options.drafts})
    flags = [*(["--speculative-config", speculation] if options.drafts else []), *options.flags]
    log = options.log or Path(tempfile.mkdtemp(prefix="soak-"), "server.log")
    print(f"The server's log is {log}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        model = reference_for(options.model, options.images, Path(scratch))
        flags += ["--worker-extension-cls", "benchmarks.soak.Meter"]
        with serving(model, flags, log, _ENVIRONMENT) as (url, server):
            try:
                rows = asyncio.run(soak(url, server, log, options))
            except (httpx.TransportError, TimeoutError) as error:
                sys.exit(f"The server died, or still runs requests that were dropped ({error!r}): see {log}")
    print(f"| After {options.seconds:.0f} s of {options.clients} clients | Found | |\n|---|---|---|")
    for row in rows:
        print(f"| {row.what} | {row.found} | {'' if row.passes else 'FAILS'} |")
    sys.exit(not all(row.passes for row in rows))


if __name__ == "__main__":
    main()
