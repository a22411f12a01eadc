"""Quantized files match their dense twins through vLLM. On a GPU they also run on our kernels, at the file's size."""

import pytest
import torch

from gguf_core.files import open_model
from gguf_core.plan import plan_model
from tests.engine.references import assert_matches, engine_logprobs, logprobs, twin_checkpoint
from tests.engine.running import ON_GPU, best_dtype, probe
from tests.support import mixed_file, model_file, smollm2

pytestmark = pytest.mark.end_to_end
slow = pytest.mark.slow


def assert_stays_quantized(findings, path):
    """Each quantized tensor is in a packed parameter, the embedding and the head among them."""
    assert any("embed_tokens" in name for name in findings["packed"])
    if open_model(path).metadata["general.architecture"] != "gemma2":  # whose head is the embedding's own module
        assert "lm_head.weight" in findings["packed"]
    if not ON_GPU:
        return
    assert any("gguf_matmul" in name or "gguf_matvec" in name for name in findings["kernels"])
    assert findings["compiled_early"]
    assert findings["compiled_late"] == []
    served = {weight.source for weight in plan_model(open_model(path)).weights.values()}
    assert 0.95 <= findings["weight_bytes"] / sum(tensor.nbytes for tensor in served) <= 1.04


@pytest.mark.parametrize(("family", "kind"), [
    ("llama", "mixed"),
    ("qwen3moe", "Q4_K_M"),
    ("qwen35", "Q4_K_M"),
    ("gemma4moe", "Q4_K_M"),
    pytest.param("llama", "Q4_K_M", marks=slow),
    pytest.param("qwen2", "Q4_K_M", marks=slow),
    pytest.param("qwen3", "Q4_K_M", marks=slow),
    pytest.param("qwen35", "IQ3_XXS", marks=slow),
    pytest.param("qwen35moe", "Q4_K_M", marks=slow),
    pytest.param("qwen35moe", "mixed", marks=slow),
    pytest.param("gemma2", "Q4_K_M", marks=slow),
    pytest.param("gemma3", "Q4_K_M", marks=slow),
    pytest.param("gemma3", "IQ3_XXS", marks=slow),
    pytest.param("gemma4", "Q4_K_M", marks=slow),
])  # fmt: skip
def test_a_quantized_file_matches_its_dense_twin(family, kind, tmp_path):
    path, dtype = mixed_file(family) if kind == "mixed" else model_file(family, kind), best_dtype(family)
    # vLLM 0.36 always serves Llama on its Transformers back end, so one case takes that on any version.
    back_end = "transformers" if (family, kind) == ("llama", "mixed") and not ON_GPU else "auto"
    findings = probe(path, tmp_path, dtype=dtype, model_impl=back_end)
    assert_matches(findings, twin_checkpoint(path, tmp_path / "twin"), dtype)
    assert_stays_quantized(findings, path)


@slow
@pytest.mark.gpu
def test_a_real_model_runs_on_our_kernels(tmp_path):
    assert_stays_quantized(probe(smollm2(), tmp_path), smollm2())


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0", "IQ3_S"])
def test_a_real_model_has_the_perplexity_of_its_twin(kind, tmp_path):
    findings = probe(smollm2(kind), tmp_path, script="perplexity", max_num_seqs=16)
    twin = twin_checkpoint(smollm2(kind), tmp_path / "twin")
    for phase in ("prefill", "decode"):
        scored = {"sequences": findings[phase]}
        pairs = zip(findings[phase], logprobs(twin, scored), strict=True)
        exact = [table.gather(1, ids[1:, None])[-len(chosen) :, 0] for (ids, chosen), table in pairs]
        ours, expected = (torch.cat(parts).mean().neg().exp().item() for parts in (engine_logprobs(scored), exact))
        print(f"Perplexity in {phase}: {ours:.3f}, against {expected:.3f}")
        assert ours == pytest.approx(expected, rel=0.005)
