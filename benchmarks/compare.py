"""The whole comparison with Humming, as JSON. It takes a card of 80 GB and 64 GB free in TMPDIR.

python -m benchmarks.compare [--only mixes serving] [--json FILE]

Each part replaces its own in the file as soon as it is done. `benchmarks.report` writes the docs from that file.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import engine, serving, stepping, synthetic
from benchmarks.roofline import Device

FIGURES = Path(__file__).with_name("figures.json")
SERVED_MODEL = "qwen3-8b"
PREFILL_TOKENS = 4096
BUSY_TOKENS = 1024
"""About what a busy server's steps with prompts hold."""


class Run(NamedTuple):
    """Engines whose files are on the disk together."""

    sides: dict[str, tuple[str, ...]]
    users: tuple[int, ...]
    prefill: int = 0


RUNS = {
    "plain": [Run(dict.fromkeys(synthetic.MODELS, ("ours", "humming")), (1, 4, 16, 64), PREFILL_TOKENS)],
    "mtp": [Run(dict.fromkeys(["qwen35-27b", "qwen35-35b-a3b"], ("ours+mtp", "humming+mtp")), (1, 4, 16))],
    "mixes": [
        Run({f"qwen35-27b:{mix}": ("ours",) for mix in ("Q4_K_XL", "IQ4_XS", "Q8_0")}, (1, 4)),
        Run({"qwen35-27b:IQ3_M": ("ours",), "qwen35-27b": ("bf16",)}, (1, 4)),
    ],
    "busy": [Run({SERVED_MODEL: ("ours", "humming")}, (128,), BUSY_TOKENS)],
}
PARTS = ("plain", "mtp", "mixes", "serving", "busy", "starts")


def _time_engines(run: Run, device: Device, scratch: Path) -> Iterator[dict[str, Any]]:
    def write(model: str) -> Path:
        needs_weights = any(side.startswith("ours") for side in run.sides[model])
        synthetic.write(synthetic.shape_of(model), file := scratch / f"{model}.gguf", hollow=not needs_weights)
        return file

    options = engine.Options(run.users, prefill=run.prefill, profile=scratch)
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(write, run.sides))
    engines = [engine.Engine(file, side) for file in files for side in run.sides[file.stem]]
    for result in (*engine.measure(engines, options), *(engine.roofline(file, device, options) for file in files)):
        print(engine.table_row(result, options), flush=True)
        yield asdict(result) | {"profiles": {name: stepping.by_kind(rows) for name, rows in result.profiles.items()}}


def _measure(part: str, device: Device) -> Any:
    if part not in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            synthetic.write(synthetic.shape_of(SERVED_MODEL), file := Path(scratch, "model.gguf"))
            if part == "starts":
                return serving.time_starts(file, list(serving.SIDES), serving.ROOMY)
            return serving.time_clients(file, list(serving.SIDES), serving.CLIENTS, serving.ROOMY)
    results: list[dict[str, Any]] = []
    for run in RUNS[part]:
        with tempfile.TemporaryDirectory() as scratch:
            results += _time_engines(run, device, Path(scratch))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path, default=FIGURES)
    options = parser.parse_args()
    device, figures = Device.measure(), json.loads(options.json.read_text()) if options.json.exists() else {}
    setup = asdict(device) | {"versions": {name: version(name) for name in ("vllm", "torch", "triton")}}
    for part in options.only:
        figures[part] = {"setup": setup, "results": _measure(part, device)}
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 2))
        options.json.write_text(json.dumps(rounded, indent=1) + "\n")
    timed = (result for part in options.only if part in RUNS for result in figures[part]["results"])
    if failed := [f"{result['model']} on {result['side']}" for result in timed if not result["decode"]]:
        parser.exit(1, f"These engines failed, with the errors above: {', '.join(failed)}\n")


if __name__ == "__main__":
    main()
