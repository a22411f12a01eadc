"""Qwen3 with six experts, two of them used."""

from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.support.building import SHAPE, save_random
from tests.support.vocabularies import qwen


def build(folder, **overrides):
    _, stops = qwen(folder, "qwen2", "Qwen-Qwen3-0.6B")
    settings = {
        "head_dim": 128,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    config = Qwen3MoeConfig(**SHAPE | settings | overrides, eos_token_id=stops[0])
    save_random(Qwen3MoeForCausalLM(config), folder, stops)
