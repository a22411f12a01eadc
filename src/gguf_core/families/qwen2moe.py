"""Qwen1.5-MoE and Qwen2's mixture of experts."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.families.qwen2 import QWEN_PARSERS
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "Qwen2MoeForCausalLM", "qwen2_moe")
    config |= decoder.expert_counts(model, "num_experts")
    width = model.count("feed_forward_length")
    return config | {
        "intermediate_size": width,
        # The first files lack both of these widths.
        "moe_intermediate_size": model.count("expert_feed_forward_length", width // config["num_experts_per_tok"]),
        "shared_expert_intermediate_size": model.count("expert_shared_feed_forward_length", width),
        "norm_topk_prob": False,  # not in the file; false in every published model
    }


def build_table(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from decoder.attention(config, bias=True)
        yield from decoder.routed_experts(hidden, config["moe_intermediate_size"], config["num_experts"])
        yield from decoder.gated_shared_expert(hidden, config["shared_expert_intermediate_size"])

    return decoder.decoder(config, layer)


FAMILIES = [Family("qwen2moe", build_config, build_table, QWEN_PARSERS)]
