"""gpt-oss, with a window of 32, YaRN from a length of 64, and Harmony's markers."""

from transformers import GptOssConfig, GptOssForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, rope
from tests.support.vocabularies import byte_level

_MARKERS = ("startoftext", "endoftext", "return", "constrain", "channel", "start", "end", "message", "call")
_YARN = {"factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False, "original_max_position_embeddings": 64}
_SETTINGS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": EXPERT_WIDTH, "sliding_window": 32}


def build(folder, **overrides):
    named = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    markers = [f"<|{marker}|>" for marker in _MARKERS]
    ids = byte_level(folder, "gpt-4o", markers, template="openai-gpt-oss-120b", adds_bos=False, **named)
    stops = [ids["<|return|>"], ids["<|endoftext|>"], ids["<|call|>"]]
    settings = SMALL | rope(1.5e5, rope_type="yarn", **_YARN) | _SETTINGS
    model = GptOssForCausalLM(GptOssConfig(**settings | overrides, eos_token_id=stops[0]))
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data.fill_(3)  # large enough for the experts' clamps to act
    save_random(model, folder, stops)
