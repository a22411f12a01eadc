"""The time that an image adds to a request: a GGUF with its mmproj, beside a checkpoint of the same shapes.

python -m benchmarks.images [--size 1024] [--rounds 40]

The tower is Qwen3.5's, at full size. The text model is a small one, so that it does not dilute the comparison. Weights
are random, and the checkpoint's are vLLM's dummy weights in bf16. Both engines run at once and take turns, request by
request. The time is that of a whole request for one token, with the processor's work and without any cache.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import synthetic
from benchmarks.children import Child
from benchmarks.projector import TowerShape, write_projector
from gguf_core.extensions import Addition
from gguf_core.files import open_model
from gguf_core.snapshot import build_snapshot
from gguf_vision.extension import Vision

TARGET = 1.05
_TEXT = replace(synthetic.MODELS["qwen35-27b"], layers=4, hidden=1024, feed_forward=3584, vocabulary=4096)
_IMAGE, _QUESTION = "<|vision_start|><|image_pad|><|vision_end|>", "What is this?"
_WARM_UP_ROUNDS = 3


def write_sides(folder: Path, blocks: int) -> dict[str, dict[str, str]]:
    """The arguments that name each side's model."""
    model, projector = folder / "model.gguf", folder / "mmproj-F16.gguf"
    synthetic.write(_TEXT, model)
    write_projector(TowerShape(_TEXT.hidden, blocks), projector)
    additions = {"vision": Addition(Vision(), open_model(projector))}
    checkpoint = folder / "checkpoint"
    shutil.copytree(build_snapshot(open_model(model), folder, additions=additions), checkpoint)
    config = json.loads((checkpoint / "config.json").read_text())
    del config["quantization_config"]
    (checkpoint / "config.json").write_text(json.dumps(config))
    return {"ours": {"model": str(model)}, "checkpoint": {"model": str(checkpoint), "load_format": "dummy"}}


def run_engine(source: dict[str, str], options: argparse.Namespace, parent: Connection) -> None:
    """Answer each seed with the seconds of a request with that image, and of one without."""
    from vllm import LLM, SamplingParams

    length = (options.size // 32 + 8) ** 2 + 256
    settings = {
        "max_model_len": length,
        "max_num_batched_tokens": length,
        "max_num_seqs": 1,
        "enable_prefix_caching": False,
        "mm_processor_cache_gb": 0,
        "skip_mm_profiling": True,
        "kv_cache_memory_bytes": 512 << 20,
        "gpu_memory_utilization": 0.05,  # given the cache's size, only the share that must be free at the start
        "gdn_prefill_backend": "triton",
    }
    llm, sampling = LLM(**source | settings | options.engine_args), SamplingParams(max_tokens=1, detokenize=False)

    def seconds(prompt: dict[str, Any]) -> float:
        start = time.perf_counter()
        llm.generate(prompt, sampling, use_tqdm=False)
        return time.perf_counter() - start

    parent.send("ready")
    while (seed := parent.recv()) is not None:
        pixels = np.random.default_rng(seed).integers(256, size=(options.size, options.size, 3), dtype=np.uint8)
        seeing = {"prompt": _IMAGE + _QUESTION, "multi_modal_data": {"image": Image.fromarray(pixels)}}
        parent.send((seconds(seeing), seconds({"prompt": _QUESTION})))


def measure(sides: dict[str, dict[str, str]], options: argparse.Namespace) -> dict[str, list[float]]:
    """For each side, the median seconds with and without an image."""
    times = defaultdict(list)
    with contextlib.ExitStack() as stack:
        pipes = {side: stack.enter_context(Child(run_engine, source, options)).pipe for side, source in sides.items()}
        for pipe in pipes.values():
            pipe.recv()
        for seed in range(_WARM_UP_ROUNDS + options.rounds):
            for side in sorted(pipes, reverse=bool(seed % 2)):
                pipes[side].send(seed)
                times[side].append(pipes[side].recv())
    return {side: list(map(statistics.median, zip(*times[side][_WARM_UP_ROUNDS:], strict=True))) for side in sides}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1024, help="the image's side, in pixels")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--blocks", type=int, default=TowerShape.blocks, help="fewer shorten the tower, for a CPU")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="further arguments of LLM(), as JSON")
    options = parser.parse_args()
    if min(options.size, options.rounds, options.blocks) < 1:
        parser.error("--size, --rounds and --blocks must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        try:
            medians = measure(write_sides(Path(folder), options.blocks), options)
        except (EOFError, ConnectionError):
            sys.exit("An engine failed: its error is above")
    print("| Model | With the image, ms | Without, ms | Added, ms |", "|---|---|---|---|", sep="\n")
    added = {side: seeing - reading for side, (seeing, reading) in medians.items()}
    for side, (seeing, reading) in medians.items():
        print(f"| {side} | {1e3 * seeing:.1f} | {1e3 * reading:.1f} | {1e3 * added[side]:.1f} |")
    ratio = added["ours"] / added["checkpoint"]
    print(f"\nThe image adds {ratio:.3f}x the checkpoint's time. The target is {TARGET}x.")


if __name__ == "__main__":
    main()
