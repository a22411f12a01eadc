"""Qwen3-VL, whose tower also feeds the first text layers (deepstack), and Qwen3.5, whose tower does not."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import Config, Entry, Tensor, layer_norm, linear, within
from gguf_vision.tower import Composite
from gguf_vision.towers.qwen import FRAMES, MOST_TOKENS, QwenTower

_LINEARS = ("linear_fc1", "linear_fc2")


class Qwen3VL(QwenTower):
    composites: ClassVar = {
        "qwen3vl": Composite("Qwen3VLForConditionalGeneration", "qwen3_vl", "qwen3_vl_text"),
        "qwen3vlmoe": Composite("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", "qwen3_vl_moe_text"),
        "qwen35": Composite("Qwen3_5ForConditionalGeneration", "qwen3_5", "qwen3_5_text"),
        "qwen35moe": Composite("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", "qwen3_5_moe_text"),
    }

    def misfit(self) -> str | None:
        if objection := super().misfit():
            return objection
        # Qwen3-VL-8B and Qwen3.5-9B have one width and one type of projector. This tells them apart.
        fed, taken = len(self.deepstack), self.model.count("n_deepstack_layers", 0, minimum=0)
        return None if fed == taken else f"it has {fed} deepstack layers, and the model takes {taken}"

    @property
    def deepstack(self) -> list[int]:
        flags = self.projector.flags("is_deepstack_layers", [False] * self.depth)
        return [index for index, flag in enumerate(flags) if flag]

    @property
    def positions(self) -> int:
        return (self.projector.count("image_size") // self.patch_size) ** 2

    def vision_config(self) -> Config:
        return self.shared_config() | {
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward_width,
            "out_hidden_size": self.text_width,
            "hidden_act": "gelu_pytorch_tanh",
            "num_position_embeddings": self.positions,
            "deepstack_visual_indexes": self.deepstack,
        }

    def text_changes(self, text: Config) -> Config:
        return self.with_axes(text, mrope_interleaved=True)

    def around_blocks(self) -> Iterator[Entry]:
        yield Tensor("v.patch_embd.bias", "patch_embed.proj.bias", (self.width,))
        yield Tensor("v.position_embd.weight", "pos_embed.weight", (self.positions, self.width))
        yield from layer_norm("v.post_ln", "merger.norm", self.width)
        yield from within("", "merger.", self.merger(("mm.0", "mm.2"), _LINEARS))
        for place, block in enumerate(self.deepstack):
            norm = layer_norm("norm", "norm", self.width * self.merge_size**2)
            entries = [*norm, *self.merger(("fc1", "fc2"), _LINEARS)]
            yield from within(f"v.deepstack.{block}.", f"deepstack_merger_list.{place}.", entries)

    def block(self) -> Iterator[Entry]:
        width = self.width
        for number in (1, 2):
            yield from layer_norm(f"ln{number}", f"norm{number}", width)
        yield from linear("attn_qkv", "attn.qkv", (3 * width, width), bias=True)
        yield from linear("attn_out", "attn.proj", (width, width), bias=True)
        yield from self.mlp(*_LINEARS)

    def processor(self) -> Config:
        # For a video, `size` bounds the pixels of all frames together.
        video = self.pixel_settings(fewest_tokens=4, most_tokens=FRAMES * MOST_TOKENS)
        return {
            "processor_class": "Qwen3VLProcessor",
            "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **self.pixel_settings(64)},
            "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor", **video},
        }
