"""Each family in an engine: its float file equals its checkpoint, and its quantized file its dense twin."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.drafting import mtp
from tests.engine.references import engine_logprobs, logprobs, rms_gap
from tests.engine.running import ON_GPU, TWO_CORES, best_dtype, on_cpu, probe, serve
from tests.support import checkpoint, dense_twin, model_file
from tests.support.old_layouts import in_q8_0, with_head_norms, with_old_latent_layout, with_separate_experts
from tests.support.tiny.deepseek2 import LITE
from tools.demo_model import gpt2, gpt2_checkpoint

pytestmark = pytest.mark.slow

NAMES = (
    *("mixtral", "mistral3", "gptoss", "deepseek2", "deepseek3", "glm4moe", "glm4moelite", "qwen3next", "phi3"),
    *("qwen2moe", "olmoe", "granite", "granitehybrid", "llama4", "gpt2", "stablelm"),
)
KINDS = {"gptoss": "MXFP4_MOE"}
# The file cannot hold these, and Llama 4's own 8,192 would not show in a short prompt.
OVERRIDES = {"llama4": {"attention_chunk_size": 128}}
# vLLM's CPU back end needs these for the checkpoints. For the files, they are our defaults.
CPU_REMEDIES = {
    "glm4moelite": {"compilation_config": {"custom_ops": ["-rotary_embedding"]}},
    "granitehybrid": {"enable_prefix_caching": False},
}
DECODED = slice(-11, None)


def run(name, folder, *models, env=(), script="series", **arguments):
    """The findings for each model, which may also be a dictionary of engine arguments."""
    series = [model if isinstance(model, dict) else {"model": str(model)} for model in models]
    for changes in series:
        if not ON_GPU and Path(changes["model"]).is_dir():
            changes |= CPU_REMEDIES.get(name, {})
    arguments = {"dtype": best_dtype(name), "enforce_eager": True, "hf_overrides": OVERRIDES.get(name)} | arguments
    return probe(None, folder, env, script=script, series=series, **arguments)["series"]


def assert_equal(name, ours, theirs, what):
    """Within 1e-3 in float32. In bfloat16, within twice what that dtype costs the checkpoint in transformers."""
    first, second = engine_logprobs(ours), engine_logprobs(theirs)
    worst = (torch.cat(first) - torch.cat(second)).abs().max().item()
    print(f"{name}, {what}: RMS gap {rms_gap(first, second):.2g}, largest {worst:.2g}")
    if best_dtype(name) == "float32":
        assert worst <= 1e-3
        return
    rounded, exact = (logprobs(checkpoint(name), theirs, dtype) for dtype in (torch.bfloat16, torch.float32))
    allowed = 2 * rms_gap(rounded, exact)
    assert rms_gap(first, second) <= allowed
    # Decoding runs other kernels. In so few steps, one changed choice of an expert would decide a mean.
    steps = torch.cat([a[DECODED] - b[DECODED] for a, b in zip(first, second, strict=True)])
    assert steps.square().mean(1).sqrt().median() <= allowed


@pytest.mark.parametrize("name", NAMES)
def test_files_equal_their_checkpoint_and_their_twin(name, tmp_path):
    quantized = model_file(name, KINDS.get(name, "Q4_K_M"))
    models = (model_file(name, "BF16"), checkpoint(name), quantized, dense_twin(quantized))
    floats, original, packed, twin = run(name, tmp_path, *models)
    if best_dtype(name) == "float32":
        # LongRoPE switches factors by the length of a sequence in transformers, and by the engine's limit in vLLM.
        long = {"sequences": floats["sequences"][: 2 if name == "phi3" else None]}
        exact = logprobs(checkpoint(name), long, **OVERRIDES.get(name, {}))
        torch.testing.assert_close(engine_logprobs(long), exact, rtol=0, atol=1e-3)
    assert_equal(name, floats, original, "float file and checkpoint")
    assert_equal(name, packed, twin, "quantized file and twin")
    assert packed["packed"]
    assert floats["packed"] == twin["packed"] == []
    with pytest.raises(AssertionError):
        assert_equal(name, packed, original, "quantized file and checkpoint, which must differ")


@pytest.mark.parametrize("name", ["qwen3next", "glm4moe", "glm4moelite", "gemma4moe"])
def test_files_draft_what_their_checkpoint_and_their_twin_draft(name, tmp_path):
    def engine(source):
        assistant = {"model": str(source("_gemma4_assistant"))} if name == "gemma4moe" else {}
        return {"model": str(source(name)), "speculative_config": mtp(2) | assistant}

    def quantized(model):
        return model_file(model, "Q4_K_M")

    sources = (
        lambda model: model_file(model, "BF16"),
        checkpoint,
        quantized,
        lambda model: dense_twin(quantized(model)),
    )
    arguments = {"script": "series_drafts", "async_scheduling": False, "enable_prefix_caching": False}
    floats, original, packed, twin = (f["drafts"] for f in run(name, tmp_path, *map(engine, sources), **arguments))
    agreed = [ours[0][0] == theirs[0][0] for ours, theirs in zip(packed, twin, strict=True)]
    drafts = [tuple(draft) for steps in original for draft in steps]
    print(f"{name}: {len(set(drafts))} different of {len(drafts)} drafts; twin: {sum(agreed)} of {len(agreed)}")
    assert len(set(drafts)) >= len(original)
    assert floats == original
    # Random weights leave near ties, which bfloat16 decides either way. A miswired drafter agrees on next to none.
    assert sum(agreed) >= len(agreed) * (1 if best_dtype(name) == "float32" else 0.5)


@on_cpu
@pytest.mark.parametrize("name", ["qwen3next", "granitehybrid", "gptoss", "deepseek3", "phi3"])
def test_two_ranks_equal_one(name, tmp_path):
    path = model_file(name, KINDS.get(name, "Q4_K_M"))
    (two,) = run(name, tmp_path / "two", path, env=TWO_CORES, tensor_parallel_size=2)
    assert_equal(name, two, *run(name, tmp_path / "one", path), "two ranks and one")


@on_cpu
def test_old_layouts_equal_the_new(tmp_path):
    """Of DeepSeek, this is V2-Lite, whose queries have no low rank."""
    mixtral, lite = model_file("mixtral", "Q4_K_M"), with_old_latent_layout(model_file("deepseek2", **LITE))
    floats, quantized = lite.write(tmp_path / "floats.gguf"), in_q8_0(lite).write(tmp_path / "quantized.gguf")
    pairs = {
        "separate and stacked experts": (with_separate_experts(mixtral).write(tmp_path / "mixtral.gguf"), mixtral),
        "old V2-Lite and checkpoint": (floats, checkpoint("deepseek2", **LITE)),
        "old quantized V2-Lite and twin": (quantized, dense_twin(quantized)),
    }
    findings = iter(run("mixtral", tmp_path, *(model for pair in pairs.values() for model in pair)))
    for what in pairs:
        assert_equal("mixtral", next(findings), next(findings), what)


@on_cpu
def test_stablelm_12b_on_the_transformers_back_end(tmp_path):
    """vLLM 0.32's own StableLM has neither the parallel residual nor the norms of each head."""
    path, original = with_head_norms(tmp_path)
    (findings,) = run("stablelm", tmp_path, path, model_impl="transformers")
    torch.testing.assert_close(engine_logprobs(findings), logprobs(original, findings), rtol=0, atol=1e-3)


@on_cpu
def test_real_gpt2_gives_transformers_log_probabilities(tmp_path):
    text = "The capital of France is Paris, and the capital of Italy is Rome. In 1969, Neil Armstrong walked on"
    with serve(gpt2(), tmp_path, dtype="float32", max_logprobs=64) as server:
        settings = {"temperature": 0, "max_tokens": 8, "logprobs": 64, "echo": True}
        extra = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (reply,) = server.client.completions.create(
            model=server.model, prompt=text, **settings, extra_body=extra
        ).choices
    assert reply.prompt_token_ids == AutoTokenizer.from_pretrained(gpt2_checkpoint()).encode(text)
    (exact,) = logprobs(
        gpt2_checkpoint(), {"sequences": [(torch.tensor(reply.prompt_token_ids + reply.token_ids), None)]}
    )
    gaps = [
        abs(value - step[int(token.removeprefix("token_id:"))].item())
        for step, top in zip(exact, reply.logprobs.top_logprobs[1:], strict=True)
        for token, value in top.items()
    ]
    print(f"GPT-2: the largest of {len(gaps)} gaps is {max(gaps):.2g}; {reply.text!r}")
    assert max(gaps) <= 1e-3
