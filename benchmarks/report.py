"""Write the page and the chart of a comparison, from the JSON of `benchmarks.compare`.

python -m benchmarks.report [FILE] [--into FOLDER]
"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import serving, stepping
from benchmarks.compare import BUSY_TOKENS, FIGURES, PARTS, PREFILL_TOKENS, SERVED_MODEL
from benchmarks.tables import markdown_row

Results = dict[tuple[str, str], dict[str, Any]]
"""By model and side."""

COLUMNS = {"1": "1 user", "4": "4", "16": "16", "64": "64", "prefill": "Prefill"}
FLAGSHIP = "qwen35-27b"
TARGETS = {
    "qwen3-8b": (1.10, 1.10, 1.03, 1.0, 0.95),
    FLAGSHIP: (1.12, 1.10, 1.05, 1.0, 0.97),
    "qwen35-35b-a3b": (1.10, 1.05, 1.0, 1.0, 0.95),
}
"""Ours over Humming. Any other shape is held to 95% of the 27B's."""
MTP_TARGETS = {FLAGSHIP: (1.15, 1.15, 1.0)}
LLAMA_CPP = {
    "qwen3-8b": (253, 638, 1846, 3951, 10229),
    FLAGSHIP: (81, 211, 485, 777, 2724),
    "qwen35-35b-a3b": (220, 495, 855, 1452, 9311),
}
"""Commit 0c1e57098 on an H100 80GB HBM3, with flash attention, by `llama-bench` and `llama-batched-bench`."""


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(titles) - labels)
    return "\n".join(markdown_row([*row, *[""] * (len(titles) - len(row))]) for row in (titles, rule, *rows))


def _against(value: float, target: float | None, digits: int = 2, at_most: bool = False) -> str:
    """A miss is bold. It is judged before rounding, and gets another digit if that would hide it."""
    text = f"{value:,.{digits}f}"
    if target is None:
        return text
    is_met = value <= target if at_most else value >= target
    if not is_met and text == f"{target:,.{digits}f}":
        text = f"{value:,.{digits + 1}f}"
    return f"{text if is_met else f'**{text}**'} / {target:,.{digits}f}"


def _rates(result: dict[str, Any]) -> list[float]:
    return [*result["decode"].values(), *([result["prefill"]] if result["prefill"] else [])]


def _ratios(ours: dict[str, Any], rival: dict[str, Any]) -> list[float]:
    return [first / second for first, second in zip(_rates(ours), _rates(rival), strict=True)]


def _models(results: Results) -> list[str]:
    return [model for model, side in results if side == "roofline"]


def _speed_rows(results: Results, model: str, ending: str, targets: Sequence[float | None]) -> Iterator[list[str]]:
    ours, rival = results[model, f"ours{ending}"], results[model, f"humming{ending}"]
    yield [model, "Ours", *(f"{rate:,.0f}" for rate in _rates(ours))]
    yield ["", "Humming", *(f"{rate:,.0f}" for rate in _rates(rival))]
    yield ["", "Ratio / target", *map(_against, _ratios(ours, rival), targets)]


def _plain(results: Results) -> Iterator[str]:
    rows: list[list[str]] = []
    for model in _models(results):
        rows += _speed_rows(results, model, "", TARGETS.get(model) or [0.95 * each for each in TARGETS[FLAGSHIP]])
        others = {"Roofline": _rates(results[model, "roofline"]), "llama.cpp": LLAMA_CPP.get(model)}
        rows += [["", name, *(f"{rate:,.0f}" for rate in rates)] for name, rates in others.items() if rates]
    yield "## Q4_K_M files"
    yield "A shape without targets of its own is held to 95% of the 27B's."
    yield "![Our speed over Humming's, by model and number of users](comparison.svg)"
    yield _table(["Model", "Engine", *COLUMNS.values()], rows, labels=2)
    yield (
        "llama.cpp's rows are from another run, on an H100 80GB HBM3: commit 0c1e57098, by `llama-bench` and\n"
        "`llama-batched-bench`, which leave out scheduling and sampling."
    )
    for model in _models(results):
        ours, rival = (results[model, side]["distinct_experts"] for side in ("ours", "humming"))
        if ours and rival:
            crowd = f"{stepping.ROUTED_USERS} users"
            yield f"In a step of {crowd}, a layer of {model} takes {ours:.0f} experts, and Humming's {rival:.0f}."
    yield "### Memory"
    yield _table(["GiB", "The file", "Our weights", "The load's peak", "Humming's weights"], _memory_rows(results))
    yield "### One step"
    yield (
        "Milliseconds, ours / Humming. A kernel counts from the end of those before it. The last row is from the\n"
        "timed steps, without the profiler: where it exceeds the kernels' sum, the GPU waits for the host."
    )
    for model in _models(results):
        yield _profile(model, [results[model, side] for side in ("ours", "humming")])


def _memory_rows(results: Results) -> Iterator[list[str]]:
    for model in _models(results):
        sizes = [results[model, "ours"][f"{name}_bytes"] for name in ("file", "weight", "load_peak")]
        yield [model, *(f"{size / 2**30:.2f}" for size in (*sizes, results[model, "humming"]["weight_bytes"]))]


def _step_microseconds(result: dict[str, Any], column: str, prefill: int) -> dict[str, float]:
    kernels = result["profiles"][column]
    seconds = prefill / result["prefill"] if column == "prefill" else int(column) / result["decode"][column]
    return kernels | {"All kernels": sum(kernels.values()), "The whole step": 1e6 * seconds}


def _profile(
    title: str, sides: Sequence[dict[str, Any]], columns: dict[str, str] = COLUMNS, prefill: int = PREFILL_TOKENS
) -> str:
    steps = {column: [_step_microseconds(side, column, prefill) for side in sides] for column in sides[0]["profiles"]}
    rows = (
        [name, *(" / ".join(f"{side[name] / 1000:.2f}" for side in step) for step in steps.values())]
        for name in next(iter(steps.values()))[0]
    )
    return _table([title, *map(columns.__getitem__, steps)], rows)


def _mtp(results: Results, plain: Results) -> Iterator[str]:
    rows: list[list[str]] = []
    for model in _models(results):
        rows += _speed_rows(results, model, "+mtp", MTP_TARGETS.get(model, [None] * 3))
        gains = (rate / plain[model, "ours"]["decode"][n] for n, rate in results[model, "ours+mtp"]["decode"].items())
        rows.append(["", "Our gain from MTP", *(f"{gain:.2f}" for gain in gains)])
    yield "## With MTP\n\nThree drafts a step. The acceptance is set to 2.5 tokens a step, not measured."
    yield _table(["Model", "Engine", *list(COLUMNS.values())[:3]], rows, labels=2)


def _mixes(results: Results, plain: Results) -> Iterator[str]:
    def bytes_a_second(of: Results, model: str) -> list[float]:
        return [rate * of[model, "roofline"]["step_bytes"] for rate in _rates(of[model, "ours"])]

    def row(mix: str, what: str, ours: list[float], other: list[float], *targets: float | None) -> list[str]:
        cells = zip(_rates(results[f"{FLAGSHIP}:{mix}", "ours"]), ours, other, targets, strict=False)
        return [mix, what, *(f"{rate:,.0f} ({_against(a / b, target)})" for rate, a, b, target in cells)]

    mixed = {mix: _rates(results[f"{FLAGSHIP}:{mix}", "ours"]) for mix in ("IQ4_XS", "IQ3_M", "Q8_0")}
    moved = bytes_a_second(results, f"{FLAGSHIP}:Q4_K_XL"), bytes_a_second(plain, FLAGSHIP)
    rows = [row("Q4_K_XL", "Q4_K_M's bytes a second", *moved, 0.93, 0.93)]
    rows += [row(mix, "Q4_K_M", mixed[mix], _rates(plain[FLAGSHIP, "ours"]), 1, 1) for mix in ("IQ4_XS", "IQ3_M")]
    rows += [row("Q8_0", "vLLM on bf16", mixed["Q8_0"], _rates(results[FLAGSHIP, "bf16"]), 1.6, None)]
    yield f"## Other mixes of {FLAGSHIP}\n\nIn brackets is the ratio / target."
    yield _table(["Mix", "Compared with", "1 user", "4"], rows, labels=2)
    yield "One step in milliseconds, as above:"
    sides = [results[f"{FLAGSHIP}:{mix}", "ours"] for mix in ("IQ4_XS", "IQ3_M")]
    yield _profile("IQ4_XS / IQ3_M / Q4_K_M", [*sides, plain[FLAGSHIP, "ours"]])


def _served(found: dict[str, Any]) -> Iterator[str]:
    ours = found["ours"]

    def beside(rival: dict[str, Any]) -> str:
        rates = (_against(ours[n]["output_throughput"], rival[n]["output_throughput"], 0) for n in ours)
        waits = (_against(ours[n]["p99_itl_ms"], rival[n]["p99_itl_ms"], 1, at_most=True) for n in ours)
        return _table(["Clients", *ours], [["Tokens a second", *rates], ["99th percentile between tokens, ms", *waits]])

    yield f"## Through `vllm serve`\n\nFor {SERVED_MODEL}, ours / Humming."
    yield (
        f"`vllm bench serve` sends prompts of {serving.PROMPT_TOKENS} tokens and asks for {serving.REPLY_TOKENS}, "
        f"each give or take {serving.SPREAD:.0%}."
    )
    yield beside(found["humming"])
    yield "Humming can be given [our larger CUDA graphs](options.md) too, which are not its default:"
    yield beside(found["humming+graphs"])


def _busy(results: Results) -> Iterator[str]:
    yield "A busy server's steps in milliseconds, as above. Both engines have CUDA graphs for them:"
    titles = {"128": "128 users", "prefill": f"A prompt of {BUSY_TOKENS:,} tokens"}
    yield _profile(SERVED_MODEL, [results[SERVED_MODEL, side] for side in ("ours", "humming")], titles, BUSY_TOKENS)


def _starts(found: dict[str, Any]) -> Iterator[str]:
    ours, rival, tuned = found["ours"], found["humming"], found["humming+graphs"]
    rows = [
        ["With warm caches", _against(ours["warm_seconds"], rival["warm_seconds"], 1, at_most=True)],
        ["The same, where Humming has our graphs", _against(ours["warm_seconds"], tuned["warm_seconds"], 1, True)],
        ["With empty caches, side by side", f"{ours['cold_seconds']:.1f} / {rival['cold_seconds']:.1f}"],
        ["Of that, compiling our kernels / target", _against(ours["compile_seconds"], 60, 1, at_most=True)],
    ]
    yield _table(["From the command to the first token", "Seconds"], rows)


def _setup(setup: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    return f"Timed on one {setup['name']} with {versions}."


def _results(part: dict[str, Any]) -> Results:
    return {(result["model"], result["side"]): result for result in part["results"]}


def page(figures: dict[str, Any]) -> str:
    plain = _results(figures["plain"])
    sections = {
        "plain": lambda part: _plain(plain),
        "mtp": lambda part: _mtp(_results(part), plain),
        "mixes": lambda part: _mixes(_results(part), plain),
        "serving": lambda part: _served(part["results"]),
        "busy": lambda part: _busy(_results(part)),
        "starts": lambda part: _starts(part["results"]),
    }
    setup = figures["plain"]["setup"]
    paragraphs = [
        "# Beside Humming",
        "Tokens a second, with **random weights in real shapes**. The rival is an int4 checkpoint on vLLM's\n"
        "Humming kernels, timed in the same run. A miss is bold.\n"
        "[testing.md](testing.md#the-engine-benchmark) has the method, and\n"
        "[performance.md](performance.md#the-misses) explains the misses.",
        f"{_setup(setup)} The roofline takes its measured {setup['bytes_per_second'] / 1e12:.2f} TB/s and "
        f"{setup['flops'] / 1e12:.0f} TFLOP/s.",
    ]
    for name in sorted(figures, key=PARTS.index):
        paragraphs += sections[name](figures[name])
        if _setup(figures[name]["setup"]) != _setup(setup):
            paragraphs.append(_setup(figures[name]["setup"]))
    return "\n\n".join(
        [*paragraphs, "`python -m benchmarks.report` writes this page from `benchmarks.compare`'s JSON.\n"]
    )


def draw(figures: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    results, figure = _results(figures["plain"]), Figure(figsize=(8, 3.2), layout="constrained")
    axes, models = figure.subplots(), _models(results)
    for index, model in enumerate(models):
        places = [column + (index + 0.5) * 0.8 / len(models) - 0.4 for column in range(len(COLUMNS))]
        bars = axes.bar(
            places, _ratios(results[model, "ours"], results[model, "humming"]), 0.8 / len(models), label=model
        )
        axes.bar_label(bars, fmt="%.2f", label_type="center", rotation=90, color="white", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(COLUMNS)), list(COLUMNS.values()))
    axes.set(ylabel="Ours / Humming", title=f"Q4_K_M, random weights, {figures['plain']['setup']['name']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(models), frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):  # small, and the same each time
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=FIGURES)
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args()
    figures = json.loads(options.file.read_text()) if options.file.is_file() else {}
    if "plain" not in figures:
        parser.error(f"{options.file} has no figures of the part 'plain': run benchmarks.compare first")
    (options.into / "comparison.md").write_text(page(figures))
    draw(figures, options.into / "comparison.svg")


if __name__ == "__main__":
    main()
