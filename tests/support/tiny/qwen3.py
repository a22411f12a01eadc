"""Qwen3, with a tied head, heads wider than hidden_size / heads, and sampling defaults."""

from transformers import Qwen3Config, Qwen3ForCausalLM

from tests.support.building import SHAPE, save_random
from tests.support.vocabularies import qwen


def build(folder, **overrides):
    _, stops = qwen(folder, "qwen2", "Qwen-Qwen3-0.6B")
    settings = {
        "head_dim": 128,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    config = Qwen3Config(**SHAPE | settings | overrides, eos_token_id=stops[0])
    save_random(Qwen3ForCausalLM(config), folder, stops, do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
