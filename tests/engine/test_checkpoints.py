"""Float files give their checkpoint's log-probabilities, and the engine's other modes give the same."""

import pytest

from tests.engine.references import assert_matches, engine_logprobs, logprobs, rms_gap, twin_checkpoint
from tests.engine.running import TWO_CORES, best_dtype, on_cpu, probe
from tests.support import checkpoint, mixed_file, model_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "kind"), [
    ("llama", "F32"),  # the prompts reach far past its original context of 64
    ("qwen2", "F32"),
    ("qwen3", "F32"),
    ("qwen3", "F16"),
    ("qwen3moe", "BF16"),
    ("gemma2", "F32"),
    ("gemma3", "F32"),
    ("gemma4", "F32"),
    ("gemma4moe", "F32"),
])  # fmt: skip
def test_a_float_file_matches_its_checkpoint(family, kind, tmp_path):
    findings = probe(model_file(family, kind), tmp_path, dtype=best_dtype(family))
    assert_matches(findings, checkpoint(family), best_dtype(family))
    assert findings["packed"] == []


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_a_hybrid_comes_as_close_as_its_checkpoint_does_in_the_same_engine(family, tmp_path):
    def gap(model, folder):
        findings = probe(model, tmp_path / folder)
        return rms_gap(engine_logprobs(findings), logprobs(checkpoint(family), findings))

    # The margin is for chance: one differently rounded bit changes the rounding of all that follows.
    assert gap(model_file(family), "file") <= 1.1 * gap(checkpoint(family), "checkpoint")


def test_yarn_from_the_file_past_the_original_length(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 64}
    settings = {"rope_parameters": yarn, "max_position_embeddings": 1024}
    findings = probe(model_file("qwen3", **settings), tmp_path, dtype=best_dtype("qwen3"))
    assert_matches(findings, checkpoint("qwen3", **settings), best_dtype("qwen3"))


def test_yarn_as_qwen_documents_it(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 64.0, "original_max_position_embeddings": 64}
    yarn |= {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    findings = probe(model_file("qwen35"), tmp_path, hf_overrides={"text_config": {"rope_parameters": yarn}})
    assert_matches(findings, checkpoint("qwen35"), "bfloat16", rope_parameters=yarn)
    with pytest.raises(AssertionError, match="all"):
        assert_matches(findings, checkpoint("qwen35"), "bfloat16")


@on_cpu
@pytest.mark.parametrize(("family", "arguments"), [
    ("llama", {"enforce_eager": False}),
    ("llama", {"tensor_parallel_size": 2}),
    ("qwen3moe", {"tensor_parallel_size": 2}),
    ("qwen3moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ("qwen35", {"tensor_parallel_size": 2}),
    ("gemma4moe", {"tensor_parallel_size": 2}),
], ids=str)  # fmt: skip
def test_another_mode_of_the_engine(family, arguments, tmp_path):
    path, dtype = mixed_file(family), best_dtype(family)
    cores = TWO_CORES if "tensor_parallel_size" in arguments else {}
    findings = probe(path, tmp_path, cores, dtype=dtype, **arguments)
    assert_matches(findings, twin_checkpoint(path, tmp_path / "twin"), dtype)


@on_cpu
def test_a_safetensors_drafter_beside_a_gguf_target(tmp_path):
    drafter = {"method": "draft_model", "model": str(checkpoint("qwen3")), "num_speculative_tokens": 2}
    findings = probe(model_file("qwen3", "Q8_0"), tmp_path, dtype="float32", speculative_config=drafter)
    assert_matches(findings, twin_checkpoint(model_file("qwen3", "Q8_0"), tmp_path / "twin"), "float32")
