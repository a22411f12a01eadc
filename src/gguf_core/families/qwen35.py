"""Qwen3.5 and its successors, dense and mixture of experts: gated delta nets, with full attention every few layers."""

from collections.abc import Iterable, Iterator

from gguf_core import decoder
from gguf_core.families.qwen2 import QWEN_PARSERS
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import with_partial_rotation
from gguf_core.table import Config, Entry, Family, HeadCycle, Tensor, within
from gguf_core.transforms import as_depthwise_filter, log_of_negative, minus_one, regroup_heads

_RECURRENT, _FULL = "linear_attention", "full_attention"
_MTP_COUNT = "mtp_num_hidden_layers"


def dense_config(model: Hyperparameters) -> Config:
    config = _hybrid_config(model, "Qwen3_5ForCausalLM", "qwen3_5_text")
    return config | {"intermediate_size": model.count("feed_forward_length")}


def moe_config(model: Hyperparameters) -> Config:
    config = _hybrid_config(model, "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text") | decoder.experts_config(model)
    return config | {"shared_expert_intermediate_size": model.count("expert_shared_feed_forward_length")}


def _hybrid_config(model: Hyperparameters, architecture: str, model_type: str) -> Config:
    config = decoder.decoder_config(model, architecture, model_type)
    blocks, trunk = config["num_hidden_layers"], decoder.trunk_config(model, _MTP_COUNT)
    key_heads, value_heads = model.count("ssm.group_count"), model.count("ssm.time_step_rank")
    if value_heads % key_heads:
        raise model.refusal("ssm.time_step_rank", f"is {value_heads}, not a multiple of the {key_heads} key heads")
    return with_partial_rotation(model, config, 0.25) | {
        # A count of none is left out, since vLLM builds a checkpoint's MTP layer by the target's count.
        **{key: count for key, count in trunk.items() if count},
        "layer_types": _layer_types(model, blocks)[: trunk["num_hidden_layers"]],
        "attn_output_gate": True,
        "linear_conv_kernel_dim": model.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": model.count("ssm.state_size"),
        "linear_value_head_dim": model.count("ssm.inner_size") // value_heads,
        "mamba_ssm_dtype": "float32",  # as published; without it vLLM keeps the state in the model's dtype
    }


def _layer_types(model: Hyperparameters, blocks: int) -> list[str]:
    interval = model.count("full_attention_interval", 4)
    periodic = [(index + 1) % interval != 0 for index in range(blocks)]
    flags = model.flags("attention.recurrent_layers", periodic)
    return [_RECURRENT if flag else _FULL for flag in flags]


def build_table(config: Config) -> Iterator[Entry]:
    yield from decoder.decoder(config, lambda index: decoder_layer(config, config["layer_types"][index]), minus_one)
    yield from decoder.mtp_blocks(config, _MTP_COUNT)


def decoder_layer(config: Config, layer_type: str, delta_net: Iterable[Entry] | None = None) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    yield decoder.norm("attn_norm", "input_layernorm", hidden, minus_one)
    yield decoder.norm("post_attention_norm", "post_attention_layernorm", hidden, minus_one)
    if layer_type == _RECURRENT:
        yield from within("", "linear_attn.", delta_net or _gated_delta_net(config))
    else:
        yield from decoder.query_key_norms(config, minus_one)
        yield from decoder.attention(config, gated=True)
    if experts := config.get("num_experts"):
        yield from decoder.routed_experts(hidden, config["moe_intermediate_size"], experts)
        yield from decoder.gated_shared_expert(hidden, config["shared_expert_intermediate_size"])
    else:
        yield from decoder.gated_mlp(hidden, config["intermediate_size"])


def _gated_delta_net(config: Config) -> Iterator[Entry]:
    hidden, taps = config["hidden_size"], config["linear_conv_kernel_dim"]
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    cycle = HeadCycle(groups, config["linear_value_head_dim"])
    queries_and_keys, values = 2 * groups * config["linear_key_head_dim"], heads * cycle.width
    channels = queries_and_keys + values
    by_channel, by_head = regroup_heads(cycle, queries_and_keys), regroup_heads(HeadCycle(groups, 1))

    yield Tensor("attn_qkv.weight", "in_proj_qkv.weight", (channels, hidden), by_channel)
    yield Tensor("attn_gate.weight", "in_proj_z.weight", (values, hidden), regroup_heads(cycle))
    yield from decoder.fused("attn_qkv_gate", ("attn_qkv", "attn_gate"), bias=False)
    yield Tensor("ssm_beta.weight", "in_proj_b.weight", (heads, hidden), by_head)
    yield Tensor("ssm_alpha.weight", "in_proj_a.weight", (heads, hidden), by_head)
    yield from decoder.fused("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), bias=False)
    yield Tensor("ssm_conv1d.weight", "conv1d.weight", (channels, taps), by_channel, values=as_depthwise_filter)
    yield Tensor("ssm_a", "A_log", (heads,), by_head, values=log_of_negative)
    yield Tensor("ssm_dt.bias", "dt_bias", (heads,), by_head)
    yield decoder.norm("ssm_norm", "norm", cycle.width)
    yield Tensor("ssm_out.weight", "out_proj.weight", (hidden, values), columns=cycle)


def state_bytes(config: Config) -> int:
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    matrices = (4 if config.get("mamba_ssm_dtype") == "float32" else 2) * values * config["linear_key_head_dim"]
    convolution = 2 * (2 * keys + values) * (config["linear_conv_kernel_dim"] - 1)
    return config["layer_types"].count(_RECURRENT) * (matrices + convolution)


FAMILIES = [
    Family("qwen35", dense_config, build_table, QWEN_PARSERS, state_bytes),
    Family("qwen35moe", moe_config, build_table, QWEN_PARSERS, state_bytes),
]
