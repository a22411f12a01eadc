"""The speculative config of a GGUF target, and the drafters that vLLM builds from it, without an engine."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from gguf_core import extensions
from gguf_core.errors import GGUFError
from tests.engine.drafting import mtp
from tests.engine.running import on_cpu
from tests.support import checkpoint, model_file
from tests.support.drafting import split_off_mtp

MTP = mtp(3)


@pytest.fixture
def split(tmp_path):
    trunk, sidecar = split_off_mtp(model_file("qwen35", "Q4_K_M"))
    return trunk.write(tmp_path / "model.gguf"), sidecar.write(tmp_path / "mtp-model.gguf")


def load_drafter(load, path, **settings):
    """The drafter as the loader leaves it, before vLLM hands it the target's tables."""
    _, config = load(path, speculative_config=MTP | settings)
    with set_current_vllm_config(config):
        return get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)


def test_every_way_to_ask_for_mtp_gives_one_config(configure, split):
    trunk, sidecar = split
    named = {"model": str(sidecar), "num-speculative-tokens": 3}
    ways = [
        {"speculative_config": MTP},
        {"speculative_config": MTP | {"method": "qwen3_5_mtp"}},
        {"speculative_config": named},
        {"speculative_config": MTP | {"model": str(sidecar.parent)}},
        {"spec_method": "mtp", "spec_model": str(sidecar), "spec_tokens": 3},
    ]
    drafters = [configure(trunk, **way).speculative_config for way in ways]
    assert {(d.method, d.num_speculative_tokens, *d.draft_model_config.architectures) for d in drafters} == {
        ("mtp", 3, "Qwen3_5MTP")
    }
    (snapshot,) = {drafter.model for drafter in drafters}
    assert snapshot != configure(trunk).model_config.model
    assert named == {"model": str(sidecar), "num-speculative-tokens": 3}


def test_with_the_plugin_switched_off_only_mtp_is_refused(configure, monkeypatch):
    path = model_file("qwen35", "Q4_K_M")
    configure(path)  # loads the plugins
    monkeypatch.setattr(extensions, "_classes", {})
    configure(path, speculative_config={"model": str(path), "num_speculative_tokens": 2})
    with pytest.raises(GGUFError, match="Add gguf_mtp to VLLM_PLUGINS"):
        configure(path, speculative_config=MTP)


@on_cpu
def test_ngrams_are_refused_where_they_would_corrupt_a_recurrent_state(configure):
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    assert configure(model_file("qwen3", "Q4_K_M"), speculative_config=ngram).speculative_config.method == "ngram"
    with pytest.raises(GGUFError, match="vLLM gives wrong text"):
        configure(model_file("qwen35", "Q4_K_M"), speculative_config=ngram)


def test_a_gguf_is_no_eagle_head(configure):
    path = model_file("qwen3", "Q4_K_M")
    with pytest.raises(GGUFError, match="cannot be the drafter of the method 'eagle3'"):
        configure(path, speculative_config=MTP | {"method": "eagle3", "model": str(path)})


@on_cpu
@pytest.mark.parametrize(("name", "kind"), [
    ("qwen35", "Q4_K_M"),
    ("qwen35", "F32"),
    pytest.param("qwen35moe", "Q4_K_M", marks=pytest.mark.slow),
    pytest.param("qwen35moe", "F32", marks=pytest.mark.slow),
])  # fmt: skip
def test_the_layer_stays_quantized_and_allocates_no_table(load, log, name, kind):
    parameters = dict(load_drafter(load, model_file(name, kind)).named_parameters(remove_duplicate=False))
    assert [parameters.pop(f"{table}.weight").numel() for table in ("model.embed_tokens", "lm_head")] == [0, 0]
    matrices = {p.dtype for key, p in parameters.items() if "norm" not in key and not key.endswith("gate.weight")}
    assert matrices == {torch.bfloat16 if kind == "F32" else torch.uint8}
    assert "Attempted to load" not in log.text


@on_cpu
def test_a_checkpoints_mtp_layer_may_draft_for_a_file_without_one(load, split):
    drafter = load_drafter(load, split[0], model=str(checkpoint("qwen35")))
    assert {parameter.dtype for parameter in drafter.parameters()} == {torch.bfloat16}
    assert len(drafter.model.layers) == 1
