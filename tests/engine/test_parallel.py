"""Two real ranks give the log-probabilities of one, and each holds only its share."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine.references import assert_matches, assert_same_scores, twin_checkpoint
from tests.engine.running import ON_GPU, TWO_CORES, best_dtype, probe_steps, serve
from tests.support import model_file

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(ON_GPU, reason="the ranks are two cores of a CPU")

MODES = {
    "tensor": {"tensor_parallel_size": 2},
    # On a CPU, a pipeline needs the warm-up run that an eager engine skips. This mode makes it, and compiles nothing.
    "pipeline": {"pipeline_parallel_size": 2, "enforce_eager": False, "compilation_config": {"mode": 1}},
    "expert": {"enable_expert_parallel": True},
    "transformers": {"model_impl": "transformers"},  # which vLLM 0.36 takes for Llama and Qwen2
}


SHAPES = {
    "llama": {"intermediate_size": 768},
    "qwen35moe": {"layer_types": ["linear_attention", "full_attention"] * 2},  # each stage needs an attention layer
}


def quantized(family):
    return model_file(family, "Q4_K_M", **SHAPES.get(family, {}))


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    @functools.cache
    def one_rank(family, like_a_pipeline=False):
        """A pipeline's mode takes other implementations of the norms, which round differently in bf16."""
        arguments = MODES["pipeline"] | {"pipeline_parallel_size": 1} if like_a_pipeline else {}
        return probe_steps(quantized(family), tmp_path_factory.mktemp(family), dtype=best_dtype(family), **arguments)

    return one_rank


def layer_bytes(parameters):
    return sum(found["bytes"] for name, found in parameters.items() if found["packed"] and ".layers." in name)


@slow
@pytest.mark.parametrize(("family", "mode"), [
    ("llama", "tensor"),  # 768 columns of Q4_K and of Q6_K, and a head of its own
    ("llama", "pipeline"),
    ("llama", "tensor transformers"),
    ("qwen3", "pipeline"),  # a tied head, on another rank than the embedding
    ("qwen3", "pipeline transformers"),
    ("qwen3moe", "tensor"),
    ("qwen3moe", "tensor expert"),
    ("qwen35moe", "pipeline"),
    ("qwen35moe", "tensor expert"),
])  # fmt: skip
def test_two_ranks_score_as_one(one_rank, family, mode, tmp_path):
    arguments = {name: value for word in mode.split() for name, value in MODES[word].items()}
    path, dtype = quantized(family), best_dtype(family)
    expected = one_rank(family, True) if (mode, dtype) == ("pipeline", "bfloat16") else one_rank(family)
    findings = probe_steps(path, tmp_path, env=TWO_CORES, dtype=dtype, **arguments)
    if dtype == "float32" or mode == "pipeline":
        assert_same_scores(findings["base"], expected["base"], atol=1e-3)
    else:  # each rank rounds its part of a sum to bf16
        assert_matches(findings["base"], twin_checkpoint(path, tmp_path / "twin"), dtype)
    whole = layer_bytes(expected["ranks"][0])
    assert [layer_bytes(rank) / whole for rank in findings["ranks"]] == pytest.approx([0.5, 0.5], abs=0.05)
    if "pipeline" in mode:
        first, second = (set(re.findall(r"layers\.\d+", " ".join(rank))) for rank in findings["ranks"])
        assert first.isdisjoint(second)


@slow
def test_data_parallel_copies_score_as_one(one_rank, tmp_path):
    """This back end cannot share experts among such ranks. `test_slices.py` has our part of that."""
    settings = {"dtype": "float32", "data_parallel_size": 2, "max_logprobs": 1024, "api_server_count": 1}
    sequences = one_rank("qwen3")["base"]["sequences"][1:]

    def score(index):
        reply = server.client.completions.create(
            model=server.model,
            prompt=sequences[index][0].tolist(),
            max_tokens=1,
            extra_body={"prompt_logprobs": 1024},
            extra_headers={"X-data-parallel-rank": str(index % 2)},
        )
        steps = reply.choices[0].prompt_logprobs[1:]
        return torch.tensor([[step[str(token)]["logprob"] for token in range(1024)] for step in steps])

    with serve(quantized("qwen3"), tmp_path, TWO_CORES, **settings) as server, ThreadPoolExecutor(2) as clients:
        scores = list(clients.map(score, range(len(sequences))))
        assert all(server.metric("vllm:prompt_tokens_total", engine=engine) for engine in "01")
    torch.testing.assert_close(scores, [values for _, values in sequences], rtol=0, atol=1e-3)
