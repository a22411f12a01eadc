"""Qwen3, dense and mixture of experts."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.families.qwen2 import QWEN_PARSERS
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family


def dense_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "Qwen3ForCausalLM", "qwen3")
    return config | {"intermediate_size": model.count("feed_forward_length")}


def moe_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "Qwen3MoeForCausalLM", "qwen3_moe")
    config |= decoder.experts_config(model)
    return config | {
        "intermediate_size": model.count("feed_forward_length", config["moe_intermediate_size"], minimum=0),
        "norm_topk_prob": True,  # not in the file; true in every published model
    }


def build_table(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from decoder.query_key_norms(config)
        yield from decoder.attention(config)
        if experts := config.get("num_experts"):
            yield from decoder.routed_experts(hidden, config["moe_intermediate_size"], experts)
        else:
            yield from decoder.gated_mlp(hidden, config["intermediate_size"])

    return decoder.decoder(config, layer)


FAMILIES = [
    Family("qwen3", dense_config, build_table, QWEN_PARSERS),
    Family("qwen3moe", moe_config, build_table, QWEN_PARSERS),
    # Without images, the three axes of positions are equal, and nothing is added to the first layers.
    Family("qwen3vl", dense_config, build_table, QWEN_PARSERS),
    Family("qwen3vlmoe", moe_config, build_table, QWEN_PARSERS),
]
