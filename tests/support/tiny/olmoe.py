"""OLMoE with four experts, two of them used. As published, each query head has its own keys."""

from transformers import OlmoeConfig, OlmoeForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, rope
from tests.support.vocabularies import byte_level

_SETTINGS = {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": EXPERT_WIDTH, "num_key_value_heads": 4}


def build(folder, **overrides):
    named = {"eos_token": "<|endoftext|>", "pad_token": "<|padding|>"}
    plain = ["|||IP_ADDRESS|||", "    ", "   "]
    ids = byte_level(folder, "olmo", list(named.values()), plain, template="Qwen-Qwen2.5-7B-Instruct", **named)
    stop = ids["<|endoftext|>"]
    config = OlmoeConfig(**SMALL | rope(1e4) | _SETTINGS | overrides, eos_token_id=stop, pad_token_id=None)
    save_random(OlmoeForCausalLM(config), folder, [stop])
