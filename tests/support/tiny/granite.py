"""Granite 3, with a tied head and four multipliers."""

from transformers import GraniteConfig, GraniteForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import SMALL, rope
from tests.support.vocabularies import byte_level

GRANITE = SMALL | {
    "attention_multiplier": 0.0625,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.66,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
}


def granite_tokenizer(folder, rule, template):
    """Returns the ids that end a turn."""
    markers = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
    return [byte_level(folder, rule, markers, template=template, eos_token=markers[0])[markers[0]]]


def build(folder, **overrides):
    stops = granite_tokenizer(folder, "refact", "ibm-granite-granite-3.3-2B-Instruct")
    config = GraniteConfig(**GRANITE | rope(1e7) | overrides, eos_token_id=stops[0])
    save_random(GraniteForCausalLM(config), folder, stops)
