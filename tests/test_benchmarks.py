"""The benchmarks run, on shrunken models. Nothing here holds them to a speed."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from benchmarks import compare, engine, report, serving, stepping, synthetic
from benchmarks.mixes import MIXES
from benchmarks.projector import TowerShape, write_projector
from benchmarks.roofline import Device, Workload
from gguf_core.files import open_model
from gguf_core.snapshot import build_snapshot
from gguf_vision.extension import Vision
from tests.support import Contents
from tools import llama_cpp


def shrunken(name, folder):
    model = synthetic.shape_of(name)
    sizes = {"layers": 4, "hidden": 256, "feed_forward": 256, "heads": 4, "kv_heads": 2, "vocabulary": 1024}
    if model.is_hybrid:
        sizes |= {"delta_key_heads": 2, "delta_value_heads": 6, "experts": min(model.experts, 16)}
    synthetic.write(replace(model, **sizes), folder / f"{name}.gguf")
    return folder / f"{name}.gguf"


@pytest.mark.parametrize("name", [*synthetic.MODELS, *(f"qwen35-27b:{mix}" for mix in list(MIXES)[1:])])
def test_synthetic_files_pass_the_audit_and_hold_plausible_weights(name, tmp_path):
    file = shrunken(name, tmp_path)
    assert (build_snapshot(open_model(file), tmp_path) / "tokenizer.json").exists()
    tensors = Contents.read(file).tensors
    for table in tensors.keys() & {"token_embd.weight", "output.weight"}:
        values = tensors[table].values()
        assert abs(values.mean()) < 0.002
        assert values.std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS", "IQ3_M", "Q8_0"])
def test_a_mix_has_the_types_that_llama_cpp_records_for_the_27b(mix):
    schema = (llama_cpp.source() / "tests/snapshots/qwen3.6-27b.schema").read_text()
    plain, *exceptions = schema.partition(f"[{mix}] ")[2].partition("\n\n")[0].splitlines()
    tensors = synthetic.list_tensors(synthetic.shape_of(f"qwen35-27b:{mix}"))
    ours = {t.name: t.type.name for t in tensors if t.type.name not in ("F32", plain.upper()) and ".64." not in t.name}
    assert ours == {name: kind.upper() for name, kind in map(str.split, exceptions)}


def test_one_user_is_bound_by_reading_all_but_the_embedding(tmp_path):
    model = open_model(shrunken("qwen3-8b", tmp_path))
    read = sum(tensor.nbytes for name, tensor in model.tensors.items() if name != "token_embd.weight")
    device = Device("made up", bytes_per_second=100 * read, flops=1e18)
    assert Workload(model).decode_rate(device, users=1, context=0) == pytest.approx(100)


def test_overlapping_kernels_and_gaps_add_up_to_the_step():
    spans = [("norm", 0, 2), ("matmul", 1, 10), ("side", 3, 4), ("norm", 14, 2), ("matmul", 15, 10)]
    events = [{"cat": "kernel", "name": name, "ts": start, "dur": length, "args": {}} for name, start, length in spans]
    shares = stepping.shares([{"cat": "cuda_runtime", "ts": -5, "dur": 50}, *events[::-1]], steps=2)
    assert shares == [("matmul", 1, 9, 0), ("norm", 1, 2, 1.5), ("side", 0.5, 0, 0)]


def test_a_norm_of_gemma_is_no_gemm():
    names = ["_gemma_add_rms_norm_quant_kernel", "cutlass_gemm_bf16", "gguf_matvec [320, 1, 1]"]
    kinds = stepping.by_kind(stepping.Share(name, 1, 2**index, 0) for index, name in enumerate(names))
    assert (kinds["Norms and the rest"], kinds["Matmuls"]) == (1, 6)


def made_up_comparison():
    """Ours is 1.11x the rival in every cell."""

    def results(run):
        for model, sides in run.sides.items():
            for side in (*sides, "roofline"):
                rate = 111 if side.startswith("ours") else 100
                sizes = dict.fromkeys(("step_bytes", "file_bytes", "weight_bytes", "load_peak_bytes"), 2**30)
                result = engine.Result(model, side, dict.fromkeys(run.users, rate), run.prefill and rate, **sizes)
                yield asdict(result) | {"profiles": {run.users[0]: dict.fromkeys(stepping.KINDS, 10 * rate)}}

    def served(factor):
        return {1: {"output_throughput": 100 * factor, "p99_itl_ms": 5 * factor}}

    def started(factor):
        return {"warm_seconds": 30 * factor, "cold_seconds": 90, "compile_seconds": 20}

    parts = {name: [result for run in runs for result in results(run)] for name, runs in compare.RUNS.items()}
    for name, part in (("serving", served), ("starts", started)):
        parts[name] = {"ours": part(1.11), "humming": part(1), "humming+graphs": part(1.2)}
    setup = asdict(Device("card", 3e12, 8e14)) | {"versions": {"vllm": "0.36.0"}}
    return json.loads(json.dumps({name: {"setup": setup, "results": found} for name, found in parts.items()}))


def test_the_report_shows_misses_in_bold(tmp_path):
    page = report.page(made_up_comparison())
    assert "| 1.11 / 1.10 | 1.11 / 1.10 | 1.11 / 1.03 |" in page
    assert "| **1.11** / 1.12 | 1.11 / 1.10 | 1.11 / 1.05 |" in page
    assert "| Q8_0 | vLLM on bf16 | 111 (**1.11** / 1.60) | 111 (1.11) |" in page
    assert "| Tokens a second | 111 / 100 |" in page
    assert "| Tokens a second | **111** / 120 |" in page
    assert "| With warm caches | **33.3** / 30.0 |" in page
    assert "| All kernels | 5.55 / 5.00 |\n| The whole step | 9.01 / 10.00 |" in page
    assert "| The whole step | 1153.15 / 1280.00 |" in page
    report.draw(made_up_comparison(), tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count(">1.11<") == len(synthetic.MODELS) * len(report.COLUMNS)


def test_the_comparison_in_the_docs_is_that_of_the_figures():
    page = Path(__file__).parents[1] / "docs/comparison.md"
    assert page.read_text() == report.page(json.loads(compare.FIGURES.read_text()))


def test_engines_start_in_groups_that_fit():
    assert engine.waves({"a": 30, "b": 50, "c": 25, "d": 90, "e": 20}, room=80) == [["d"], ["b", "a"], ["c", "e"]]


def engine_benchmark(name, folder, options):
    """The table that it prints, and its results."""
    command = [sys.executable, "-m", "benchmarks.engine", shrunken(name, folder), *options.split()]
    command += ["--tokens", "32", "--engine-args", '{"enforce_eager": true}', "--json", folder / "figures.json"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    return table, json.loads((folder / "figures.json").read_text())["results"]


@pytest.mark.slow
def test_the_engine_benchmark_prints_ours_beside_the_roofline(tmp_path):
    table, results = engine_benchmark("qwen3-8b", tmp_path, "--sides ours --users 1 2 --prefill 256")
    assert [result["side"] for result in results] == ["ours", "roofline"]
    for result in results:
        assert min(result["decode"]["1"], result["decode"]["2"], result["prefill"]) > 0
        assert f"| qwen3-8b | {result['side']} | {result['decode']['1']:,.0f} |" in table


@pytest.mark.slow
def test_the_engine_benchmark_counts_the_experts_of_a_step(tmp_path):
    _, (ours, _) = engine_benchmark("qwen35-35b-a3b", tmp_path, "--sides ours --users 16 --prefill 256")
    assert 8 < ours["distinct_experts"] <= 16  # one token takes 8 of the 16


@pytest.mark.slow
@pytest.mark.gpu
def test_the_engine_benchmark_prints_the_cost_of_a_step_with_drafts(tmp_path):
    table, (plain, drafting, _) = engine_benchmark("qwen35-35b-a3b", tmp_path, "--sides ours+mtp ours --users 2")
    cost = 2.5 * plain["decode"]["2"] / drafting["decode"]["2"]
    assert f"| ours+mtp | {drafting['decode']['2']:,.0f} (a step: {cost:.2f}x) |" in table
    assert "not measured" in table


@pytest.mark.slow
def test_the_serving_benchmark_times_starts_and_clients(tmp_path):
    flags = ["--enforce-eager", "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.04"]
    file = shrunken("qwen3-8b", tmp_path)
    found = serving.time_starts(file, ["ours"], flags)["ours"]
    assert found["cold_seconds"] > found["compile_seconds"] >= 0
    assert found["warm_seconds"] > 0
    assert min(serving.time_clients(file, ["ours"], [2], flags)["ours"][2].values()) > 0


def test_the_synthetic_projector_fits_a_synthetic_model(tmp_path):
    model = open_model(shrunken("qwen35-27b", tmp_path))
    write_projector(TowerShape(256, blocks=2, width=64, feed_forward=96), tmp_path / "mmproj.gguf")
    projector = open_model(tmp_path / "mmproj.gguf")
    assert Vision().misfit(model, projector) is None
    assert len(Vision().weights(model, projector)) == len(projector.tensors) - 1  # two make the patch embedding


@pytest.mark.slow
def test_the_image_benchmark_prints_the_added_time():
    options = ["--size", "256", "--rounds", "3", "--blocks", "1", "--engine-args", '{"enforce_eager": true}']
    command = [sys.executable, "-m", "benchmarks.images", *options]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    ours, checkpoint = (float(row.split("|")[4]) for row in table.splitlines()[2:4])
    assert min(ours, checkpoint) > 0
    assert float(table.partition("adds ")[2].partition("x")[0]) == pytest.approx(ours / checkpoint, rel=0.05)
