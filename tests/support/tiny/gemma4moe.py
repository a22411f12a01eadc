"""Gemma 4 in the style of 26B-A4B: experts of a width that no K-quant fits, and global keys that are also values."""

from tests.support.tiny.gemma4 import build as build_dense


def build(folder, **overrides):
    settings = {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 192,
    }
    build_dense(folder, **settings | overrides)
