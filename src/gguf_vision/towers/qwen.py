"""What Qwen's towers share: patches of two frames, a merger of neighbouring patches, and three axes of positions."""

import abc
import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from gguf_core.extensions import Config, Entry, Tensor, joined, linear, within
from gguf_vision.tower import CHANNELS, Tower

FRAMES = 2
MOST_TOKENS = 4096
"""Of one image or video, as in llama.cpp. vLLM reserves memory for the largest, and the published limit is 16,384."""


class QwenTower(Tower):
    markers: ClassVar = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }

    @abc.abstractmethod
    def block(self) -> Iterable[Entry]: ...

    @abc.abstractmethod
    def around_blocks(self) -> Iterable[Entry]: ...

    def table(self) -> Iterator[Entry]:
        shape = (self.width, CHANNELS, self.patch_size, self.patch_size)
        name = "v.patch_embd.weight"
        patches = Tensor(name, "patch_embed.proj.weight", shape, values=_join_frames, companions=(f"{name}.1",))
        yield from within("", "model.visual.", [patches, *self.around_blocks()])
        for index in range(self.depth):
            yield from within(f"v.blk.{index}.", f"model.visual.blocks.{index}.", self.block())

    def merger(self, gguf: tuple[str, str], checkpoint: tuple[str, str]) -> Iterator[Entry]:
        merged = self.width * self.merge_size**2
        yield from linear(gguf[0], checkpoint[0], (merged, merged), bias=True)
        yield from linear(gguf[1], checkpoint[1], (self.text_width, merged), bias=True)

    @property
    def merge_size(self) -> int:
        return self.projector.count("spatial_merge_size", 2)

    @property
    def token_pixels(self) -> int:
        return (self.patch_size * self.merge_size) ** 2

    def shared_config(self) -> Config:
        return {
            "depth": self.depth,
            "num_heads": self.heads,
            "in_channels": CHANNELS,
            "patch_size": self.patch_size,
            "spatial_merge_size": self.merge_size,
            "temporal_patch_size": FRAMES,
        }

    def pixel_settings(self, fewest_tokens: int, most_tokens: int = MOST_TOKENS) -> Config:
        """What the processors of images and of videos both take."""
        size = {"shortest_edge": fewest_tokens * self.token_pixels, "longest_edge": most_tokens * self.token_pixels}
        patches = {"patch_size": self.patch_size, "temporal_patch_size": FRAMES, "merge_size": self.merge_size}
        return {"size": size, **patches, **self.normalization()}

    def with_axes(self, text: Config, **settings: bool) -> Config:
        """The rotary settings, with the frequencies that go to time, height and width."""
        key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"  # as --hf-config-path may have it
        rope = text.get(key) or {}
        head_size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        frequencies = int(head_size * rope.get("partial_rotary_factor", text.get("partial_rotary_factor", 1))) // 2

        def is_valid(sections: Any) -> bool:
            is_list = isinstance(sections, list) and all(type(count) is int and count >= 0 for count in sections)
            return is_list and len(sections) >= 3 and sum(sections[:3]) == frequencies

        sections = self.model.get("rope.dimension_sections", None, is_valid, f"three shares of {frequencies}")
        return {key: rope | {"mrope_section": sections[:3], **settings}}

    def lifted(self, tokens: int) -> Config:
        """The processor's arguments that allow this many tokens."""
        return {"max_pixels": tokens * self.token_pixels}

    def limits(self) -> str:
        flag = f"--mm-processor-kwargs '{json.dumps(self.lifted(4 * MOST_TOKENS))}'"
        return f"An image or a video takes at most {MOST_TOKENS:,} tokens. For larger ones, add {flag}."


def _join_frames(*frames: Any) -> Any:
    """The file has a convolution for each frame of a patch, where the checkpoint has an axis of time."""
    return joined(*(frame.unsqueeze(2) for frame in frames), axis=2)
