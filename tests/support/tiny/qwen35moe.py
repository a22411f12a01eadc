"""Qwen3.5 with six experts, two of them used, a shared expert and a head of its own."""

from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

from tests.support.building import save_random
from tests.support.tiny.qwen35 import add_draft_layer, prepare


def build(folder, **overrides):
    stops, settings = prepare(folder)
    del settings["intermediate_size"]
    settings |= {
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 512,
    }
    model = Qwen3_5MoeForCausalLM(Qwen3_5MoeTextConfig(**settings | overrides))
    save_random(model, folder, stops)
    add_draft_layer(model, folder)
