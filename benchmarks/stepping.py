"""Time an engine's steps, and find where a GPU spends them."""

import collections
import contextlib
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

PROMPT_TOKENS = 128
WARM_STEPS, PROFILED_STEPS = 8, 8
_WINDOWS, _PREFILLS = 4, 4


class Share(NamedTuple):
    """What one kernel adds to a step."""

    kernel: str
    calls: float
    microseconds: float
    """Beyond the end of all that started earlier, so that overlapping kernels add up to the step."""
    idle_before: float


def _prompt(user: int, length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": [(31 * user + 17 * index) % 997 for index in range(length)]}


@contextlib.contextmanager
def decoding(llm: Any, users: int) -> Iterator[Callable[[int], None]]:
    """A batch past its prompts, and a function that takes so many steps of it."""
    from vllm import SamplingParams

    engine, names = llm.llm_engine, [f"{user} of {users}" for user in range(users)]
    endless = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
    for user, name in enumerate(names):
        engine.add_request(name, _prompt(user, PROMPT_TOKENS), endless)

    def take(steps: int) -> None:
        for _ in range(steps):
            if (served := len(engine.step())) != users:
                raise RuntimeError(f"A step served {served} of {users} users")

    while len(engine.step()) < users and engine.get_num_unfinished_requests() == users:
        pass
    take(WARM_STEPS)
    yield take
    engine.abort_request(names)


def step_seconds(llm: Any, users: int, steps: int) -> float:
    window, times = -(-steps // _WINDOWS), []
    with decoding(llm, users) as take:
        for _ in range(_WINDOWS):
            start = time.perf_counter()
            take(window)
            times.append((time.perf_counter() - start) / window)
    return statistics.median(times)


def prefill(llm: Any, tokens: int) -> None:
    from vllm import SamplingParams

    llm.generate(_prompt(0, tokens), SamplingParams(temperature=0, max_tokens=1, detokenize=False), use_tqdm=False)


def prefill_seconds(llm: Any, tokens: int) -> float:
    times = []
    for _ in range(_PREFILLS):
        start = time.perf_counter()
        prefill(llm, tokens)
        times.append(time.perf_counter() - start)
    return min(times)


def profile(work: Callable[[], None], steps: int, trace: Path) -> list[Share]:
    """The GPU's share of each of the `steps` that `work` takes. The whole trace is left in `trace`."""
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    return shares(json.loads(trace.read_text())["traceEvents"], steps)


def shares(events: Iterable[dict[str, Any]], steps: int) -> list[Share]:
    """Largest first. The grid in a kernel's name tells layers of different shapes apart."""
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    on_gpu.sort(key=lambda event: event["ts"])
    calls, busy_until = collections.defaultdict(list), on_gpu[0]["ts"]
    for event in on_gpu:
        start, end = max(event["ts"], busy_until), max(event["ts"] + event["dur"], busy_until)
        name = f"{event['name']:.70} {event['args'].get('grid', '')}".strip()
        calls[name].append((1, end - start, start - busy_until))
        busy_until = end
    rows = [Share(name, *(sum(column) / steps for column in zip(*rows, strict=True))) for name, rows in calls.items()]
    return sorted(rows, key=lambda row: -row.microseconds - row.idle_before)
