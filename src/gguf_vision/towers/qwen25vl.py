"""Qwen2.5-VL: Qwen2-VL with RMS norms, a gated feed-forward layer, and attention within windows in most blocks."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import Config, Entry, linear
from gguf_vision.tower import Composite
from gguf_vision.towers.qwen2vl import Qwen2VL


class Qwen25VL(Qwen2VL):
    composites: ClassVar = {"qwen2vl": Composite("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", "qwen2_5_vl_text")}
    norms_have_bias = False
    processor_class = "Qwen2_5_VLProcessor"

    def vision_config(self) -> Config:
        period = self.projector.count("n_wa_pattern")
        return self.shared_config() | {
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward_width,
            "out_hidden_size": self.text_width,
            "hidden_act": "silu",
            "fullatt_block_indexes": list(range(period - 1, self.depth, period)),
            "window_size": self.projector.count("window_size", 112),
            "tokens_per_second": 2,  # as published; transformers' default is 4
        }

    def feed_forward(self) -> Iterator[Entry]:
        yield from linear("ffn_gate", "mlp.gate_proj", (self.feed_forward_width, self.width), bias=True)
        yield from self.mlp("up_proj", "down_proj")
