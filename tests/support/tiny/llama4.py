"""Llama 4: four layers, so that the last is global, with experts in every second one."""

from transformers import Llama4ForCausalLM, Llama4TextConfig

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, rope
from tests.support.vocabularies import byte_level

_MARKERS = ("begin_of_text", "end_of_text", "header_start", "header_end", "eom", "eot")
_SCALING = {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SETTINGS = SMALL | {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "intermediate_size": EXPERT_WIDTH,
    "intermediate_size_mlp": 256,
}


def llama4_tokenizer(folder, *further):
    """Returns the markers' ids, and the ids that end a turn."""
    markers = [f"<|{marker}|>" for marker in (*_MARKERS, *further)]
    named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot|>"}
    ids = byte_level(folder, "llama4", markers, template="meta-llama-Llama-3.3-70B-Instruct", **named)
    return ids, [ids["<|end_of_text|>"], ids["<|eom|>"], ids["<|eot|>"]]


def build(folder, **overrides):
    _, stops = llama4_tokenizer(folder)
    config = Llama4TextConfig(**SETTINGS | rope(5e5, rope_type="llama3", **_SCALING) | overrides, eos_token_id=stops)
    save_random(Llama4ForCausalLM(config), folder, stops)
