"""Time an engine's steps, and find where a GPU spends them."""

import collections
import contextlib
import json
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

PROMPT_TOKENS = 128
WARM_STEPS, PROFILED_STEPS = 8, 8
ROUTED_USERS = 16
_WINDOWS, _PREFILLS = 4, 4
KINDS = {
    "Matmuls": "gguf_mat|humming|nvjet|splitK|gemm(?!a)|gemv",
    "Dequantizing": "gguf_dequantize",
    "Summing parts, activation, reordering": "gguf_sum|gguf_prepare|act_and_mul|mul_silu",
    "Attention and recurrence": "flash|gdn|delta|conv|chunk|merge_16|recompute",
    "Norms and the rest": "",
}
"""A kernel is of the first kind whose pattern its name has."""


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


def distinct_experts(llm: Any) -> float | None:
    """How many experts a layer uses in one step of `ROUTED_USERS`. Random weights may favour a few.

    A CUDA graph runs no hooks, so each user's text is read again as a prompt, whose last token counts. Nor does a
    compiled model, for which this is None.
    """
    from vllm import SamplingParams

    chosen, top = collections.defaultdict(set), llm.llm_engine.model_config.hf_text_config.num_experts_per_tok

    def note(block: Any, inputs: tuple[Any, ...]) -> None:
        logits, _ = block.gate(inputs[0][-1:])
        chosen[block].update(logits[0].topk(top).indices.tolist())

    def watch(model: Any) -> list[Any]:
        return [block.register_forward_pre_hook(note) for block in model.modules() if hasattr(block, "shared_expert")]

    prompts = [_prompt(user, PROMPT_TOKENS) for user in range(ROUTED_USERS)]
    settings = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, detokenize=False)
    results = llm.generate(prompts, settings, use_tqdm=False)
    (hooks,), settings.max_tokens = llm.apply_model(watch), 1
    for result in results:
        text = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        llm.generate({"prompt_token_ids": text}, settings, use_tqdm=False)
    for hook in hooks:
        hook.remove()
    return statistics.mean(map(len, chosen.values())) if chosen else None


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


def by_kind(rows: Iterable[Share]) -> dict[str, float]:
    """Microseconds of a step."""
    totals = dict.fromkeys(KINDS, 0.0)
    for row in rows:
        totals[next(kind for kind, pattern in KINDS.items() if re.search(pattern, row.kernel))] += row.microseconds
    return totals
