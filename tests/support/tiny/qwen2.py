"""Qwen2.5, with a tied head."""

from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support.building import SHAPE, save_random
from tests.support.vocabularies import qwen


def build(folder, **overrides):
    _, stops = qwen(folder, "qwen2", "Qwen-Qwen2.5-7B-Instruct")
    settings = {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    config = Qwen2Config(**SHAPE | settings | overrides, eos_token_id=stops[0])
    save_random(Qwen2ForCausalLM(config), folder, stops)
