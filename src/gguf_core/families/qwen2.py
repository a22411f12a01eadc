"""Qwen2 and Qwen2.5, and the text half of their VL models. For text, the three axes of positions of those are equal."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Parser

QWEN_PARSERS = (
    Parser("reasoning", "qwen3", "</think>"),
    Parser("tool-call", "qwen3_coder", "<function="),
    Parser("tool-call", "hermes", "<tool_call>"),
)


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "Qwen2ForCausalLM", "qwen2")
    return config | {"intermediate_size": model.count("feed_forward_length")}


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from decoder.attention(config, bias=True)
        yield from decoder.gated_mlp(config["hidden_size"], config["intermediate_size"])

    return decoder.decoder(config, layer)


FAMILIES = [Family(name, build_config, build_table, QWEN_PARSERS) for name in ("qwen2", "qwen2vl")]
