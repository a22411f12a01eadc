"""Rope settings are compared by the frequencies that transformers computes from them."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.rope import solve_llama3_scaling
from tests.support import model_file

YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}


def rotary(head_size, **parameters):
    config = LlamaConfig(head_dim=head_size, max_position_embeddings=131072, rope_parameters=parameters)
    return LlamaRotaryEmbedding(config)


@pytest.mark.parametrize(("head_size", "theta", "factor", "low", "high", "length"), [
    (128, 5e5, 8.0, 1.0, 4.0, 8192),  # Llama 3.1
    (64, 5e5, 32.0, 1.0, 4.0, 8192),  # Llama 3.2
    (128, 1e6, 16.0, 2.0, 32.0, 4096),
    (64, 5e5, 8.0, 1.0, 1.5, 8192),  # one frequency on the ramp
    (64, 5e5, 16.0, 1.0, 1.001, 8192),  # none
    (128, 5e5, 16.0, 1.0, 1.0, 8192),  # Llama 4 Scout, which has no ramp at all
])  # fmt: skip
def test_llama3_scaling_is_solved_from_its_divisors(head_size, theta, factor, low, high, length):
    ramp = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
    scaled = rotary(head_size, rope_type="llama3", rope_theta=theta, factor=factor, **ramp).inv_freq
    divisors = rotary(head_size, rope_type="default", rope_theta=theta).inv_freq / scaled
    solved = solve_llama3_scaling(divisors.tolist(), theta)
    torch.testing.assert_close(rotary(head_size, rope_theta=theta, **solved).inv_freq, scaled, rtol=1e-5, atol=0)


@pytest.mark.parametrize("parameters", [
    YARN,
    pytest.param(YARN | {"attention_factor": 1.3, "beta_fast": 16.0, "beta_slow": 2.0}, marks=pytest.mark.slow),
    pytest.param({"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, marks=pytest.mark.slow),
])  # fmt: skip
def test_scaling_survives_the_converter(parameters):
    path = model_file("qwen3", rope_parameters=parameters, max_position_embeddings=256)
    assert plan_model(open_model(path)).config["rope_parameters"] == parameters
