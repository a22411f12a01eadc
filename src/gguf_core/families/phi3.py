"""Phi-3, Phi-3.5 and Phi-4. The checkpoint's layers are fused already, and the file keeps them so."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import with_partial_rotation
from gguf_core.table import Config, Entry, Family, Parser, Tensor, Unused

_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


def build_config(model: Hyperparameters) -> Config:
    config = with_partial_rotation(model, decoder.decoder_config(model, "Phi3ForCausalLM", "phi3"), 1.0)
    length = model.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    if model.has_tensor(*_FACTORS.values()):
        pairs = int(config["head_dim"] * config["partial_rotary_factor"]) // 2
        factors = {key: _factors(model, name, pairs) for key, name in _FACTORS.items()}
        config["rope_parameters"] |= {"rope_type": "longrope", "original_max_position_embeddings": length, **factors}
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "original_max_position_embeddings": length,
        "sliding_window": model.count("attention.sliding_window", 0, minimum=0) or None,
        "pad_token_id": None,  # transformers' default lies beyond a smaller vocabulary
    }


def _factors(model: Hyperparameters, name: str, pairs: int) -> list[float]:
    factors = model.floats(name, pairs)
    if not factors or not all(0 < factor < 1e30 for factor in factors):
        raise model.tensor_refusal(name, f"is missing, or is not {pairs} positive factors")
    return factors


def build_table(config: Config) -> Iterator[Entry]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield Tensor("attn_qkv.weight", "self_attn.qkv_proj.weight", (queries + 2 * keys, hidden))
        yield Tensor("attn_output.weight", "self_attn.o_proj.weight", (hidden, queries))
        yield Tensor("ffn_up.weight", "mlp.gate_up_proj.weight", (2 * width, hidden))
        yield Tensor("ffn_down.weight", "mlp.down_proj.weight", (hidden, width))

    yield from decoder.decoder(config, layer)
    yield from map(Unused, _FACTORS.values())  # already in the config


FAMILIES = [Family("phi3", build_config, build_table, [Parser("tool-call", "phi4_mini_json", "<|tool|>")])]
