"""Qwen2 with four experts, two of them used, and a gated shared expert."""

from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, rope
from tests.support.vocabularies import qwen

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_WIDTH}


def build(folder, **overrides):
    _, stops = qwen(folder, "qwen2", "Qwen-Qwen2.5-7B-Instruct")
    settings = SMALL | rope(1e6) | _EXPERTS | {"shared_expert_intermediate_size": 256}
    save_random(Qwen2MoeForCausalLM(Qwen2MoeConfig(**settings | overrides, eos_token_id=stops[0])), folder, stops)
