"""Granite 3 and 4: Llama with four multipliers. In the hybrids, Mamba-2 takes the place of most attention layers."""

from collections.abc import Iterator
from dataclasses import replace

from gguf_core import decoder
from gguf_core.families import llama
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import with_partial_rotation
from gguf_core.table import Config, Entry, Family, Parser, Saved, Tensor, within
from gguf_core.transforms import as_depthwise_filter, flattened, log_of_negative, unpermute_rotary

_MAMBA, _ATTENTION = "linear_attention", "full_attention"
_PUBLISHED_CONTEXT = {2**20: 131072}  # without rope, the converter writes the first in place of the model's own


def dense_config(model: Hyperparameters) -> Config:
    if not model.flag("rope.scaling.finetuned", True):
        raise model.refusal("rope.scaling.finetuned", "switches rope off, which only the hybrids can")
    config = llama.shared_config(model, "GraniteForCausalLM", "granite", max(_kv_heads(model)))
    # The converter files Granite 4.0's dense models here too. Their one feed-forward layer is the "shared" one.
    width = model.count("expert_shared_feed_forward_length", 0, minimum=0) or config["intermediate_size"]
    return config | llama.biases_config(model) | _multipliers(model, config) | {"intermediate_size": width}


def hybrid_config(model: Hyperparameters) -> Config:
    kv_heads = _kv_heads(model)
    config = decoder.decoder_config(model, "GraniteMoeHybridForCausalLM", "granitemoehybrid", max(kv_heads))
    inner, heads = model.count("ssm.inner_size"), model.count("ssm.time_step_rank")
    if inner % config["hidden_size"] or inner % heads:
        raise model.refusal("ssm.inner_size", f"is {inner}, no multiple of the model's width and its {heads} heads")
    if has_rope := model.flag("rope.scaling.finetuned", True):
        config = with_partial_rotation(model, config, 1.0)
    else:
        length = config["max_position_embeddings"]
        config["max_position_embeddings"] = _PUBLISHED_CONTEXT.get(length, length)
    width, has_experts = model.count("feed_forward_length"), model.count("expert_count", 0, minimum=0) > 0
    no_experts = {"num_local_experts": 0, "num_experts_per_tok": 0}
    return config | {
        **_multipliers(model, config),
        **(decoder.expert_counts(model, "num_local_experts") if has_experts else no_experts),
        "intermediate_size": width,
        "shared_intermediate_size": model.count("expert_shared_feed_forward_length", 0 if has_experts else width, 0),
        "layer_types": [_ATTENTION if count else _MAMBA for count in kv_heads],
        "position_embedding_type": "rope" if has_rope else "nope",
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": inner // config["hidden_size"],
        "mamba_n_groups": model.count("ssm.group_count"),
        "mamba_d_state": model.count("ssm.state_size"),
        "mamba_d_conv": model.count("ssm.conv_kernel"),
        "mamba_conv_bias": model.has_tensor(*(f"blk.{i}.ssm_conv1d.bias" for i in range(len(kv_heads)))),
    }


def _kv_heads(model: Hyperparameters) -> list[int]:
    """For each layer. Mamba layers have none."""
    counts = decoder.per_layer(model, "attention.head_count_kv", minimum=0)
    if len(set(counts) - {0}) != 1:
        raise model.refusal("attention.head_count_kv", "is not the same in all attention layers")
    return counts


def _multipliers(model: Hyperparameters, config: Config) -> Config:
    return {
        "attention_multiplier": model.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": model.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": model.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": model.number("logit_scale", 0.0) or 1.0,
    }


def hybrid_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        if config["layer_types"][index] == _MAMBA:
            yield from within("", "mamba.", _mamba(config))
        else:
            yield from decoder.attention(config, rotary=unpermute_rotary(config["head_dim"]))
        yield from _feed_forward(config)

    return decoder.decoder(config, layer)


def _mamba(config: Config) -> Iterator[Entry]:
    hidden, heads, groups = config["hidden_size"], config["mamba_n_heads"], config["mamba_n_groups"]
    inner, state = heads * config["mamba_d_head"], groups * config["mamba_d_state"]
    saved, channels = Saved("in_proj.weight"), inner + 2 * state
    rows = {"z": inner, "x": inner, "B": state, "C": state, "dt": heads}
    for entry in decoder.sliced("ssm_in.weight", saved.checkpoint, rows, hidden):
        is_shared = groups == 1 and entry.gguf.endswith(("[B]", "[C]"))  # by all heads, and so by all ranks
        yield replace(entry, saved=saved, replicated=is_shared) if isinstance(entry, Tensor) else entry
    yield Tensor("ssm_conv1d.weight", "conv1d.weight", (channels, config["mamba_d_conv"]), values=as_depthwise_filter)
    if config["mamba_conv_bias"]:
        yield Tensor("ssm_conv1d.bias", "conv1d.bias", (channels,))
    yield Tensor("ssm_dt.bias", "dt_bias", (heads,))
    yield Tensor("ssm_a", "A_log", (heads, 1), values=lambda decay: log_of_negative(flattened(decay)))
    yield Tensor("ssm_d", "D", (heads, 1), values=flattened)
    yield Tensor("ssm_norm.weight", "norm.weight", (groups, inner // groups), values=flattened)
    yield Tensor("ssm_out.weight", "out_proj.weight", (hidden, inner))


def _feed_forward(config: Config) -> Iterator[Entry]:
    hidden, experts = config["hidden_size"], config["num_local_experts"]
    if experts:
        yield decoder.router(hidden, experts, "block_sparse_moe.router.layer")
        yield from decoder.saved_as(
            decoder.stacked_experts(hidden, config["intermediate_size"], experts, module="block_sparse_moe.experts"),
            {
                Saved("block_sparse_moe.input_linear.weight"): "ffn_gate_exps.weight ffn_up_exps.weight",
                Saved("block_sparse_moe.output_linear.weight"): "ffn_down_exps.weight",
            },
        )
    if width := config["shared_intermediate_size"]:
        suffix, names = "_shexp" if experts else "", ("gate_proj", "up_proj", "output_linear")
        yield from decoder.saved_as(
            decoder.gated_mlp(hidden, width, suffix=suffix, module="shared_mlp", projections=names),
            {Saved("shared_mlp.input_linear.weight"): f"ffn_gate{suffix}.weight ffn_up{suffix}.weight"},
        )


def state_bytes(config: Config) -> int:
    inner, size = config["mamba_n_heads"] * config["mamba_d_head"], config["mamba_d_state"]
    convolution = (inner + 2 * config["mamba_n_groups"] * size) * (config["mamba_d_conv"] - 1)
    return config["layer_types"].count(_MAMBA) * 2 * (inner * size + convolution)


_PARSERS = (
    Parser("reasoning", "granite", "Here is my thought process"),
    Parser("tool-call", "granite", "<|tool_call|>"),
    Parser("tool-call", "granite4", "<tool_call>"),
)
FAMILIES = [
    Family("granite", dense_config, llama.build_table, _PARSERS),
    Family("granitehybrid", hybrid_config, hybrid_table, _PARSERS, state_bytes),
]
