"""OLMoE. It normalises queries and keys over all heads at once."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "OlmoeForCausalLM", "olmoe") | decoder.expert_counts(model, "num_experts")
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "norm_topk_prob": False,  # not in the file; false in every published model
    }


def build_table(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield decoder.norm("attn_q_norm", "self_attn.q_norm", hidden)
        yield decoder.norm("attn_k_norm", "self_attn.k_norm", config["num_key_value_heads"] * config["head_dim"])
        yield from decoder.attention(config)
        yield from decoder.routed_experts(hidden, config["intermediate_size"], config["num_experts"])

    return decoder.decoder(config, layer)


FAMILIES = [Family("olmoe", build_config, build_table)]
