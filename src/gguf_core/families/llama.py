"""Llama 2 and 3, and the many models that share their architecture."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.errors import refusal
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import FREQUENCY_DIVISORS, with_llama3_scaling
from gguf_core.table import Config, Entry, Family, Parser, Unused
from gguf_core.transforms import unpermute_rotary


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "LlamaForCausalLM", "llama")
    if model.count("expert_count", 0, minimum=0) > 1:
        cause = "llama files with experts, such as Mixtral's, are not supported"
        raise refusal(model.header.path, cause, "Serve the original checkpoint")
    head_size = config["head_dim"]
    if model.count("rope.dimension_count", head_size) != head_size:
        raise model.refusal("rope.dimension_count", f"is not the head size, {head_size}")
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "attention_bias": decoder.has_attention_bias(model),
        "mlp_bias": model.has_tensor("blk.0.ffn_up.bias"),
        "rope_parameters": with_llama3_scaling(model, config["rope_parameters"], head_size),
    }


def build_table(config: Config) -> Iterator[Entry]:
    bias, mlp_bias = config["attention_bias"], config["mlp_bias"]

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from decoder.attention(config, bias, bias, unpermute_rotary(config["head_dim"]))
        yield from decoder.gated_mlp(config["hidden_size"], config["intermediate_size"], mlp_bias)

    yield from decoder.decoder(config, layer)
    yield Unused(FREQUENCY_DIVISORS)  # already in the config


FAMILIES = [Family("llama", build_config, build_table, [Parser("tool-call", "llama3_json", "Environment: ipython")])]
