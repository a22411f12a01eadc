"""Llama 3, with attention biases. Its original context of 64 makes the rope scaling show in a short prompt."""

from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.building import SHAPE, save_random
from tests.support.vocabularies import byte_level

_MARKERS = ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag")
_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def build(folder, **overrides):
    settings = SHAPE | {"rms_norm_eps": 1e-5, "attention_bias": True, "rope_parameters": dict(_ROPE)} | overrides
    ids = byte_level(
        folder,
        "llama-bpe",
        [f"<|{marker}|>" for marker in _MARKERS],
        template="meta-llama-Llama-3.1-8B-Instruct",
        size=settings["vocab_size"] - len(_MARKERS),
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>",
    )
    stops = [ids["<|end_of_text|>"], ids["<|eom_id|>"], ids["<|eot_id|>"]]
    config = LlamaConfig(**settings, bos_token_id=ids["<|begin_of_text|>"], eos_token_id=stops)
    save_random(LlamaForCausalLM(config), folder, stops)
