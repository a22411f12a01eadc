"""Llama 4: attention within chunks, every fourth layer global and without rope, and one routed expert a token."""

from collections.abc import Iterator
from typing import Any

from gguf_core import decoder
from gguf_core.families import llama
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import FREQUENCY_DIVISORS
from gguf_core.table import Config, Entry, Family, Parser, Saved, Unused
from gguf_core.transforms import joined, transposed, unpermute_rotary

_MAVERICK_EXPERTS = 128


def build_config(model: Hyperparameters) -> Config:
    config = llama.shared_config(model, "Llama4ForCausalLM", "llama4_text")
    config |= decoder.expert_counts(model, "num_local_experts")
    is_chunked = model.count("attention.sliding_window", 1, minimum=0) > 0  # the key is written only to say no
    has_rope = [int(not is_chunked or (index + 1) % 4 > 0) for index in range(config["num_hidden_layers"])]
    return config | {
        "intermediate_size": model.count("expert_feed_forward_length"),
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": model.count("interleave_moe_layer_step"),
        # The file has none of the rest. These are the published values.
        "no_rope_layers": has_rope,
        "layer_types": ["chunked_attention" if flag and is_chunked else "full_attention" for flag in has_rope],
        "attention_chunk_size": 8192 if is_chunked else None,
        "use_qk_norm": config["num_local_experts"] != _MAVERICK_EXPERTS,
    }


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from _attention(config)
        if (index + 1) % config["interleave_moe_layer_step"]:
            yield from decoder.gated_mlp(config["hidden_size"], config["intermediate_size_mlp"], module="feed_forward")
        else:
            yield from _experts(config["hidden_size"], config["intermediate_size"], config["num_local_experts"])

    yield from decoder.decoder(config, layer)
    yield Unused(FREQUENCY_DIVISORS)  # already in the config


def _attention(config: Config) -> Iterator[Entry]:
    """File and checkpoint both interleave the halves of each head. vLLM's layers do not, and its loader reorders."""

    def interleaved(matrix: Any) -> Any:
        return matrix.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)

    return decoder.saved_as(
        decoder.attention(config, rotary=unpermute_rotary(config["head_dim"])),
        {Saved(f"self_attn.{part}_proj.weight", interleaved): f"attn_{part}.weight" for part in "qk"},
    )


def _experts(hidden: int, width: int, experts: int) -> Iterator[Entry]:
    module = "feed_forward.experts"
    gate_up = Saved(f"{module}.gate_up_proj", lambda gate, up: joined(gate, up, axis=1).mT)
    yield decoder.router(hidden, experts, "feed_forward.router")
    yield from decoder.saved_as(
        decoder.stacked_experts(hidden, width, experts, module=module),
        {
            gate_up: "ffn_gate_exps.weight ffn_up_exps.weight",
            Saved(f"{module}.down_proj", transposed): "ffn_down_exps.weight",
        },
    )
    yield from decoder.gated_mlp(hidden, width, suffix="_shexp", module="feed_forward.shared_expert")


FAMILIES = [Family("llama4", build_config, build_table, [Parser("tool-call", "llama4_pythonic", "ipython")])]
