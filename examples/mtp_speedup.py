"""Measure what MTP gains for one user, on your model and your prompts.

python examples/mtp_speedup.py model.gguf [--prompts prompts.txt] [--drafts 1 2 3]

It starts an engine without MTP, and then one for each number of drafts. Each answers the prompts one at a time.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

PROMPTS = [
    "Write a Python function that merges overlapping intervals, with tests.",
    "Why are there two high tides a day, although the Moon passes overhead only once?",
    "A tank fills in 3 hours and drains in 5. How long does it take to fill with the drain open?",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
]


def draft_counts(llm: Any) -> list[int]:
    """From vLLM's metrics: the steps that had drafts, and then how many of them accepted each position."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    if "vllm:spec_decode_num_drafts" not in metrics:
        return [0]
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values
    return [metrics["vllm:spec_decode_num_drafts"].value, *accepted]


def measure(options: argparse.Namespace, prompts: list[str], drafts: int) -> tuple[float, list[float]]:
    """Tokens a second, and the share of steps in which the first, second and later drafts were accepted."""
    os.dup2(2, 1)  # vLLM's log stays out of the report
    from vllm import LLM, SamplingParams

    speculative_config = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    if speculative_config and options.sidecar:
        speculative_config["model"] = options.sidecar
    arguments = {"max_num_seqs": 1, "disable_log_stats": False} | options.engine_args
    llm = LLM(options.model, speculative_config=speculative_config, **arguments)

    def answer(prompt: str, tokens: int) -> int:
        sampling = SamplingParams(temperature=options.temperature, max_tokens=tokens)
        (result,) = llm.chat([{"role": "user", "content": prompt}], sampling, use_tqdm=False)
        return len(result.outputs[0].token_ids)

    answer("Warm up by counting to twenty.", 16)
    before, start = draft_counts(llm), time.perf_counter()
    tokens = sum(answer(prompt, options.tokens) for prompt in prompts)
    seconds = time.perf_counter() - start
    steps, *accepted = (now - then for now, then in zip(draft_counts(llm), before, strict=True))
    return tokens / seconds, [count / max(steps, 1) for count in accepted]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="as for `vllm serve`")
    parser.add_argument("--prompts", type=Path, help="a text file with one prompt a line")
    parser.add_argument("--drafts", nargs="+", type=int, default=[1, 3], help="the numbers of drafts to try")
    parser.add_argument("--sidecar", help="the file with the MTP layer, if it is not found by itself")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens in a reply")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="further arguments of LLM(), as JSON")
    options = parser.parse_args()
    prompts = (
        [line for line in options.prompts.read_text().splitlines() if line.strip()] if options.prompts else PROMPTS
    )
    if not prompts or min(options.drafts) < 1 or options.tokens < 1:
        parser.error("there must be a prompt, and --drafts and --tokens must be at least 1")

    results = {}
    for drafts in dict.fromkeys([*options.drafts, 0]):  # MTP first, so that a model without it fails at once
        # A process for each engine, so that its GPU memory is free for the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[drafts] = process.submit(measure, options, prompts, drafts).result()

    print("Drafts  Tokens/s  Speed-up  Tokens a step  Accepted, by position")
    for drafts, (rate, accepted) in sorted(results.items()):
        shares = " ".join(f"{share:.0%}" for share in accepted)
        print(f"{drafts:6}  {rate:8.1f}  {rate / results[0][0]:7.2f}x  {1 + sum(accepted):13.2f}  {shares}")


if __name__ == "__main__":
    main()
