"""The drafter of `gemma4moe`, half as wide."""

import torch
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from tests.support.tiny._gemma import GEMMA_SHAPE, gemma_tokenizer, save_gemma

_TEXT = {
    "model_type": "gemma4_text",
    "hidden_size": 128,
    "intermediate_size": 256,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 256,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
    },
}


def build(folder):
    ids = gemma_tokenizer(folder, ("<|turn>", "<turn|>"), "google-gemma-4-31B-it", plain_tokens_are_added=False)
    config = Gemma4AssistantConfig(text_config=GEMMA_SHAPE | _TEXT, backbone_hidden_size=GEMMA_SHAPE["hidden_size"])
    model = Gemma4AssistantForCausalLM(config)
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.75 + index / 32)
        torch.nn.init.zeros_(layer.self_attn.q_norm.weight)  # as in `gemma4`
    save_gemma(model, folder, [ids["<eos>"]])
