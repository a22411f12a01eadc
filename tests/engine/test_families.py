"""Each family in an engine: its float file equals its checkpoint, and its quantized file its dense twin."""

import pytest
import torch

from tests.engine.references import engine_logprobs, logprobs, rms_gap
from tests.engine.running import ON_GPU, probe
from tests.support import checkpoint, dense_twin, model_file

pytestmark = pytest.mark.slow
on_cpu = pytest.mark.skipif(ON_GPU, reason="a test of the CPU back end")

NAMES = (
    *("mixtral", "mistral3", "gptoss", "deepseek2", "deepseek3", "glm4moe", "glm4moelite", "qwen3next", "phi3"),
    *("qwen2moe", "olmoe", "granite", "granitehybrid", "llama4", "gpt2", "stablelm"),
)
KINDS = {"gptoss": "MXFP4_MOE"}
# The file cannot hold these, and Llama 4's own 8,192 would not show in a short prompt.
OVERRIDES = {"llama4": {"attention_chunk_size": 128}}
DECODED = slice(-11, None)


def dtype_of(name):
    return "bfloat16" if ON_GPU or name == "qwen3next" else "float32"


def run(name, folder, *models, env=(), **arguments):
    """The findings for each model, which may also be a dictionary of engine arguments."""
    series = [model if isinstance(model, dict) else {"model": str(model)} for model in models]
    arguments = {"dtype": dtype_of(name), "enforce_eager": True, "hf_overrides": OVERRIDES.get(name)} | arguments
    return probe(None, folder, env, script="series_probe", series=series, **arguments)["series"]


def assert_equal(name, ours, theirs, what):
    """Within 1e-3 in float32. In bfloat16, within twice what that dtype costs the checkpoint in transformers."""
    first, second = engine_logprobs(ours), engine_logprobs(theirs)
    worst = (torch.cat(first) - torch.cat(second)).abs().max().item()
    print(f"FIGURE {name}, {what}: RMS gap {rms_gap(first, second):.2g}, largest {worst:.2g}")
    if dtype_of(name) == "float32":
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
    print("FIGURE hf", name, [round((a - b).abs().max().item(), 5) for a, b in zip(engine_logprobs(floats), logprobs(checkpoint(name), floats, **OVERRIDES.get(name, {})))])
    assert_equal(name, floats, original, "float file and checkpoint")
    assert_equal(name, packed, twin, "quantized file and twin")
    assert packed["packed"]
    assert floats["packed"] == twin["packed"] == []
    with pytest.raises(AssertionError):
        assert_equal(name, packed, original, "quantized file and checkpoint, which must differ")
