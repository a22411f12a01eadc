"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with the delta net's inputs laid out key head by key head."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.families import qwen35
from gguf_core.families.qwen2 import QWEN_PARSERS
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Fused, Saved, Tensor
from gguf_core.transforms import as_depthwise_filter, log_of_negative, minus_one

_MTP_COUNT = "num_nextn_predict_layers"
_ONLY_QWEN35 = ("attn_output_gate", "mamba_ssm_dtype", "mtp_num_hidden_layers")


def build_config(model: Hyperparameters) -> Config:
    config = {key: value for key, value in qwen35.moe_config(model).items() if key not in _ONLY_QWEN35}
    return config | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        **decoder.trunk_config(model, _MTP_COUNT),
        "intermediate_size": model.count("feed_forward_length", config["moe_intermediate_size"], minimum=0),
        "norm_topk_prob": True,  # not in the file; true in every published model
    }


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        return qwen35.decoder_layer(config, config["layer_types"][index], _gated_delta_net(config))

    yield from decoder.decoder(config, layer, minus_one)
    yield from decoder.mtp_blocks(config, _MTP_COUNT)


def _gated_delta_net(config: Config) -> Iterator[Entry]:
    hidden, groups, heads = config["hidden_size"], config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = groups * config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
    channels, inputs = 2 * keys + values, "in_proj_qkvz.weight"
    parts = [
        *decoder.sliced("attn_qkv.weight", inputs, {"q": keys, "k": keys, "v": values}, hidden),
        Tensor("attn_gate.weight", f"{inputs}[z]", (values, hidden)),
    ]
    names = tuple(part.gguf for part in parts if isinstance(part, Tensor))
    yield from decoder.saved_as(parts, {Saved(inputs, groups=groups): " ".join(names)})
    yield Fused("attn_qkv_gate.weight", names)
    yield Tensor("ssm_in.weight", inputs, (channels + values, hidden), replaces=names)
    yield Tensor("ssm_ba.weight", "in_proj_ba.weight", (2 * heads, hidden), dense=True)  # 0.02% of the weights
    taps = (channels, config["linear_conv_kernel_dim"])
    yield Tensor("ssm_conv1d.weight", "conv1d.weight", taps, values=as_depthwise_filter)
    yield Tensor("ssm_a", "A_log", (heads,), values=log_of_negative)
    yield Tensor("ssm_dt.bias", "dt_bias", (heads,))
    yield decoder.norm("ssm_norm", "norm", config["linear_value_head_dim"])
    yield Tensor("ssm_out.weight", "out_proj.weight", (hidden, values))


FAMILIES = [Family("qwen3next", build_config, build_table, QWEN_PARSERS, qwen35.state_bytes)]
