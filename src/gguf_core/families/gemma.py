"""Gemma 2 and 3, and what Gemma 4 shares with them: four norms a layer, and mostly sliding-window attention."""

from collections.abc import Iterator
from typing import Any

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Parser, Transform
from gguf_core.transforms import minus_one

SLIDING, FULL = "sliding_attention", "full_attention"
_LAYER_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def gemma2_config(model: Hyperparameters) -> Config:
    config = shared_config(model, "Gemma2ForCausalLM", "gemma2")
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "query_pre_attn_scalar": _query_scalar(config, layers_of_27b=46, width_of_27b=4608),
        "sliding_window": model.count("attention.sliding_window", 4096),
        "layer_types": layer_types(model, period=2),
        # The first files lack both caps. These are the published ones.
        "attn_logit_softcapping": model.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": model.number("final_logit_softcapping", 30.0) or None,
        "tie_word_embeddings": True,  # vLLM's Gemma 2 has no place for a head
    }


def gemma3_config(model: Hyperparameters) -> Config:
    config = shared_config(model, "Gemma3ForCausalLM", "gemma3_text")
    window = model.count("attention.sliding_window", 0, minimum=0)
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "query_pre_attn_scalar": _query_scalar(config, layers_of_27b=62, width_of_27b=5376),
        "sliding_window": window or None,
        "layer_types": layer_types(model, period=6) if window else [FULL] * config["num_hidden_layers"],
        "rope_parameters": rope_by_layer_type(model, config["rope_parameters"]),
    }


def shared_config(model: Hyperparameters, architecture: str, model_type: str, kv_heads: int | None = None) -> Config:
    config = decoder.decoder_config(model, architecture, model_type, kv_heads)
    del config["hidden_act"]
    return config | {
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": model.number("final_logit_softcapping", 0.0) or None,
    }


def layer_types(model: Hyperparameters, period: int) -> list[str]:
    """The file has a flag for each layer, or a period whose last layer is global, or neither."""
    layers = decoder.layer_count(model)

    def is_valid(pattern: Any) -> bool:
        if isinstance(pattern, list):
            return len(pattern) == layers and all(flag in (0, 1) for flag in pattern)
        return type(pattern) is int and pattern > 0

    pattern = model.get("attention.sliding_window_pattern", period, is_valid, f"a period or a list of {layers} flags")
    flags = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(layers)]
    return [SLIDING if flag else FULL for flag in flags]


def rope_by_layer_type(model: Hyperparameters, global_parameters: Config) -> Config:
    """Sliding layers have a base of their own, and are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": model.number("rope.freq_base_swa", 10000.0)}
    return {FULL: global_parameters, SLIDING: sliding}


def _query_scalar(config: Config, layers_of_27b: int, width_of_27b: int) -> int:
    """Not in the file. llama.cpp knows the 27B by its depth; its width also marks a pruned or deepened one."""
    if config["num_hidden_layers"] == layers_of_27b or config["hidden_size"] == width_of_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from layer_norms(config, minus_one)
        if config["model_type"] != "gemma2":
            yield from decoder.query_key_norms(config, minus_one)
        yield from decoder.attention(config)
        yield from decoder.gated_mlp(config["hidden_size"], config["intermediate_size"])

    return decoder.decoder(config, layer, minus_one)


def layer_norms(config: Config, values: Transform | None = None) -> Iterator[Entry]:
    for gguf, checkpoint in _LAYER_NORMS.items():
        yield decoder.norm(gguf, checkpoint, config["hidden_size"], values)


FAMILIES = [
    Family("gemma2", gemma2_config, build_table),
    Family("gemma3", gemma3_config, build_table, [Parser("tool-call", "functiongemma", "<start_function_call>")]),
]
