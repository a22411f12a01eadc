"""Qwen2-VL."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import CONVERT_AGAIN, Config, Entry, Tensor, joined, layer_norm, linear, refusal
from gguf_vision.tower import Composite
from gguf_vision.towers.qwen import MOST_TOKENS, QwenTower

_FEWEST_TOKENS = 4


class Qwen2VL(QwenTower):
    composites: ClassVar = {"qwen2vl": Composite("Qwen2VLForConditionalGeneration", "qwen2_vl", "qwen2_vl_text")}
    norms_have_bias = True
    processor_class = "Qwen2VLProcessor"

    def vision_config(self) -> Config:
        ratio, rest = divmod(self.feed_forward_width, self.width)
        if rest:
            cause = f"its feed-forward width, {self.feed_forward_width}, is no multiple of {self.width}"
            raise refusal(self.projector.header.path, cause, CONVERT_AGAIN)
        sizes = {"embed_dim": self.width, "hidden_size": self.text_width, "mlp_ratio": ratio}
        return self.shared_config() | sizes | {"hidden_act": "quick_gelu"}

    def text_changes(self, text: Config) -> Config:
        return self.with_axes(text)

    def around_blocks(self) -> Iterator[Entry]:
        yield from layer_norm("v.post_ln", "merger.ln_q", self.width, self.norms_have_bias)
        yield from self.merger(("mm.0", "mm.2"), ("merger.mlp.0", "merger.mlp.2"))

    def block(self) -> Iterator[Entry]:
        width = self.width
        for number in (1, 2):
            yield from layer_norm(f"ln{number}", f"norm{number}", width, self.norms_have_bias)
        for kind, shape in {"weight": (width, width), "bias": (width,)}.items():
            others = (f"attn_k.{kind}", f"attn_v.{kind}")
            yield Tensor(f"attn_q.{kind}", f"attn.qkv.{kind}", shape, values=joined, companions=others)
        yield from linear("attn_out", "attn.proj", (width, width), bias=True)
        yield from self.feed_forward()

    def feed_forward(self) -> Iterator[Entry]:
        return self.mlp("fc1", "fc2")

    def lifted(self, tokens: int) -> Config:
        return super().lifted(tokens) | {"max_video_tokens": tokens}

    def processor(self) -> Config:
        pixels = self.pixel_settings(_FEWEST_TOKENS)
        # For a video, `size` bounds each frame. These bound the whole.
        whole = {"cap_pixels_per_frame": True, "max_video_tokens": MOST_TOKENS}
        return {
            "processor_class": self.processor_class,
            "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **pixels},
            "video_processor": {"video_processor_type": "Qwen2VLVideoProcessor", **pixels, **whole},
        }
