"""Llama 2 and 3, Mistral, Mixtral, and the many models that share their architecture."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import FREQUENCY_DIVISORS, with_llama3_scaling
from gguf_core.table import Config, Entry, Family, Parser, Unused
from gguf_core.transforms import unpermute_rotary

MISTRAL_PARSER = Parser("tool-call", "mistral", "[TOOL_CALLS]")


def build_config(model: Hyperparameters) -> Config:
    if model.count("expert_count", 0, minimum=0) > 1:
        return shared_config(model, "MixtralForCausalLM", "mixtral") | decoder.expert_counts(model, "num_local_experts")
    return shared_config(model, "LlamaForCausalLM", "llama") | biases_config(model)


def shared_config(model: Hyperparameters, architecture: str, model_type: str, kv_heads: int | None = None) -> Config:
    config = decoder.decoder_config(model, architecture, model_type, kv_heads)
    head_size = config["head_dim"]
    if model.count("rope.dimension_count", head_size) != head_size:
        raise model.refusal("rope.dimension_count", f"is not the head size, {head_size}")
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "rope_parameters": with_llama3_scaling(model, config["rope_parameters"], head_size),
    }


def biases_config(model: Hyperparameters) -> Config:
    return {"attention_bias": decoder.has_attention_bias(model), "mlp_bias": model.has_tensor("blk.0.ffn_up.bias")}


def build_table(config: Config) -> Iterator[Entry]:
    hidden, width, bias = config["hidden_size"], config["intermediate_size"], config.get("attention_bias", False)

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from decoder.attention(config, bias, bias, unpermute_rotary(config["head_dim"]))
        if experts := config.get("num_local_experts"):
            yield decoder.router(hidden, experts, "block_sparse_moe.gate")
            module, projections = "block_sparse_moe.experts", decoder.MIXTRAL_PROJECTIONS
            yield from decoder.stacked_experts(hidden, width, experts, module=module, projections=projections)
        else:
            yield from decoder.gated_mlp(hidden, width, config.get("mlp_bias", False))

    yield from decoder.decoder(config, layer)
    yield Unused(FREQUENCY_DIVISORS)  # already in the config


_PARSERS = (Parser("tool-call", "llama3_json", "Environment: ipython"), MISTRAL_PARSER)
FAMILIES = [Family("llama", build_config, build_table, _PARSERS)]
