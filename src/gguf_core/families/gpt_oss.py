"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped activation."""

from collections.abc import Iterator
from typing import Any

from gguf_core import decoder
from gguf_core.families import gemma
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Parser, Saved, Tensor
from gguf_core.transforms import joined, transposed

# The file lacks the last of these, and the first files all three. They are the published values.
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "GptOssForCausalLM", "gpt_oss")
    if config["rope_parameters"]["rope_type"] != "yarn":
        raise model.refusal("rope.scaling.type", "does not ask for YaRN, without which vLLM has no gpt-oss")
    return config | {
        **decoder.expert_counts(model, "num_local_experts"),
        "intermediate_size": model.count("expert_feed_forward_length"),
        "sliding_window": model.count("attention.sliding_window"),
        "layer_types": gemma.layer_types(model, period=2),
        "rope_parameters": _YARN | config["rope_parameters"],
        "swiglu_limit": 7.0,
    }


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config, second="post_attention_norm")
        yield from decoder.attention(config, bias=True, output_bias=True)
        yield Tensor("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],))
        yield from _experts(config["hidden_size"], config["intermediate_size"], config["num_local_experts"])

    return decoder.decoder(config, layer)


def _experts(hidden: int, width: int, experts: int) -> Iterator[Entry]:
    yield decoder.router(hidden, experts, "mlp.router")
    yield Tensor("ffn_gate_inp.bias", "mlp.router.bias", (experts,))
    gate_up, gate_up_bias = "mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias"
    yield from decoder.saved_as(
        decoder.stacked_experts(hidden, width, experts, bias=True),
        {
            Saved(gate_up, lambda gate, up: _alternating(gate.mT, up.mT)): "ffn_gate_exps.weight ffn_up_exps.weight",
            Saved(gate_up_bias, _alternating): "ffn_gate_exps.bias ffn_up_exps.bias",
            Saved("mlp.experts.down_proj", transposed): "ffn_down_exps.weight",
            Saved("mlp.experts.down_proj_bias"): "ffn_down_exps.bias",
        },
    )


def _alternating(gate: Any, up: Any) -> Any:
    return joined(gate[..., None], up[..., None], axis=-1).flatten(-2)


FAMILIES = [Family("gpt-oss", build_config, build_table, [Parser("tool-call", "openai", "<|call|>")])]
