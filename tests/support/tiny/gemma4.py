"""Gemma 4 in the style of E2B: per-layer embeddings, and last layers that share earlier keys and are twice as wide."""

import torch
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from tests.support.tiny._gemma import GEMMA_SHAPE, gemma_tokenizer, save_gemma

_PAIRS = ("turn", "channel", "tool", "tool_call", "tool_response")
_MARKERS = (*(f"<|{name}>" for name in _PAIRS), *(f"<{name}|>" for name in _PAIRS), "<|think|>", '<|"|>')


def build(folder, **overrides):
    ids = gemma_tokenizer(folder, _MARKERS, "google-gemma-4-31B-it", plain_tokens_are_added=False)
    settings = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 256,
        "global_head_dim": 256,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": GEMMA_SHAPE["vocab_size"],
        "final_logit_softcapping": 4.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
    }
    model = Gemma4ForCausalLM(Gemma4TextConfig(**GEMMA_SHAPE | settings | overrides))
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.75 + index / 32)
        # Scores are not scaled, so query norms around one would make every softmax pick a single key.
        torch.nn.init.zeros_(layer.self_attn.q_norm.weight)
    save_gemma(model, folder, [ids["<eos>"], ids["<turn|>"], ids["<|tool_response>"]])
