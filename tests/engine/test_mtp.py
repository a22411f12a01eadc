"""Speculative decoding through `vllm serve`. A miswired drafter leaves the text right, so acceptance is asserted."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.engine.drafting import first_draft_acceptance, mtp
from tests.engine.running import ENVIRONMENT, TWO_CORES, engine_arguments, on_cpu, probe, serve
from tests.support import Contents, Tensor, checkpoint, dense_twin, model_file
from tests.support.drafting import reciting_model
from tests.support.tiny._reciting import SEQUENCE

pytestmark = pytest.mark.end_to_end
slow = pytest.mark.slow
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.mark.parametrize(("network", "place", "kind", "drafts"), [
    ("dense", "in_file", "Q4_K_M", 3),
    pytest.param("dense", "in_file", "BF16", 1, marks=slow),
    pytest.param("dense", "sidecar", "Q4_K_M", 1, marks=slow),
    pytest.param("dense", "sidecar", "BF16", 3, marks=slow),
    pytest.param("experts", "in_file", "Q4_K_M", 1, marks=slow),
    pytest.param("experts", "in_file", "BF16", 3, marks=slow),
    pytest.param("experts", "sidecar", "Q4_K_M", 3, marks=slow),
    pytest.param("experts", "sidecar", "BF16", 1, marks=slow),
])  # fmt: skip
def test_first_drafts_are_accepted(network, place, kind, drafts, tmp_path):
    model = reciting_model(tmp_path, kind, experts=network == "experts", sidecar=place == "sidecar")
    assert first_draft_acceptance(model, tmp_path, mtp(drafts)) >= 0.9


@slow
@on_cpu
def test_first_drafts_are_accepted_on_two_ranks(tmp_path):
    model = reciting_model(tmp_path, "Q4_K_M", experts=True)
    assert first_draft_acceptance(model, tmp_path, mtp(2), env=TWO_CORES, tensor_parallel_size=2) >= 0.9


@slow
@pytest.mark.parametrize("swapped", ["norms", "halves"])
def test_a_miswired_layer_has_few_drafts_accepted(swapped, tmp_path):
    contents = Contents.read(reciting_model(tmp_path))
    tensors = contents.tensors
    enorm, hnorm, projection = (f"blk.2.nextn.{name}.weight" for name in ("enorm", "hnorm", "eh_proj"))
    if swapped == "norms":
        tensors[enorm], tensors[hnorm] = tensors[hnorm], tensors[enorm]
    else:
        tensors[projection] = Tensor.of(np.hstack(np.hsplit(tensors[projection].values(), 2)[::-1]))
    assert first_draft_acceptance(contents.write(tmp_path / "miswired.gguf"), tmp_path, mtp(1)) < 0.5


@slow
@on_cpu
def test_the_file_drafts_what_its_checkpoint_drafts_and_replies_as_without_mtp(tmp_path):
    # vLLM 0.32 takes these keys from a text-only target but not from its drafter, which then corrupts the heap.
    original = Path(shutil.copytree(checkpoint("_reciting"), tmp_path / "original"))
    config = json.loads((original / "config.json").read_text())
    config["rope_parameters"] = {key: value for key, value in config["rope_parameters"].items() if "mrope" not in key}
    (original / "config.json").write_text(json.dumps(config))

    def run(name, path, **arguments):
        return probe(path, tmp_path / name, script="drafts", enable_prefix_caching=False, **arguments)

    model = reciting_model(tmp_path)
    ours, theirs = run("file", model, speculative_config=mtp(3)), run("checkpoint", original, speculative_config=mtp(3))
    plain = run("plain", model)
    assert len({tuple(draft) for draft in ours["drafts"]}) >= 10
    assert ours["drafts"] == theirs["drafts"]
    assert ours["replies"] == plain["replies"]
    assert plain["log"].count("has an MTP layer. To decode faster") == 1


@slow
@on_cpu
def test_ngrams_leave_the_replies_as_they_are(tmp_path):
    model, arguments = model_file("qwen3", "Q4_K_M"), {"script": "drafts", "dtype": "float32"}
    drafted = probe(model, tmp_path / "ngram", speculative_config=NGRAM, **arguments)
    assert drafted["drafts"]
    assert drafted["replies"] == probe(model, tmp_path / "plain", **arguments)["replies"]


@slow
@pytest.mark.gpu
def test_ngrams_draft_for_a_recurrent_model(tmp_path):
    # The sequence is random, so a token that followed once before follows again only by chance.
    assert 0 < first_draft_acceptance(reciting_model(tmp_path, "Q4_K_M"), tmp_path, NGRAM) < 0.5


@slow
def test_a_gguf_draft_model_agrees_with_its_dense_twin(tmp_path):
    drafter = {"model": str(model_file("qwen3", "Q4_K_M")), "num_speculative_tokens": 2}
    with serve(dense_twin(model_file("qwen3", "Q4_K_M")), tmp_path, speculative_config=drafter) as server:
        settings = {"temperature": 0, "max_tokens": 32, "extra_body": {"ignore_eos": True}}
        server.client.completions.create(model=server.model, prompt=[SEQUENCE[:9], SEQUENCE[9:]], **settings)
        accepted, drafted = (server.metric(f"vllm:spec_decode_num_{k}_tokens_total") for k in ("accepted", "draft"))
    assert accepted >= 0.75 * drafted > 0
    assert "Dequantizing" not in server.log.read_text()


@slow
def test_the_example_reports_acceptance_and_speed(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Recite it.\n\nAgain, please.\n")
    options = ["--prompts", prompts, "--drafts", "2", "--tokens", "32", "--engine-args", json.dumps(engine_arguments())]
    command = [
        sys.executable,
        Path(__file__).parents[2] / "examples/mtp_speedup.py",
        reciting_model(tmp_path),
        *options,
    ]
    report = subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True, timeout=900)
    print(report)
    assert re.search(r"^ +0 +[\d.]+ +1\.00x +1\.00 *$", report, re.M)
    per_step, first, second = re.search(r"^ +2 +[\d.]+ +[\d.]+x +([\d.]+) +(\d+)% (\d+)%$", report, re.M).groups()
    assert 1 < float(per_step) == pytest.approx(1 + (int(first) + int(second)) / 100, abs=0.02)
