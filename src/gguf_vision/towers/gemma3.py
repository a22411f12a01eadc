"""Gemma 3."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import Config, Entry, Tensor, minus_one, within
from gguf_vision.tower import Composite
from gguf_vision.towers.siglip import SiglipTower

_PLACEHOLDER = "<image_soft_token>"
_BILINEAR = 2


class Gemma3(SiglipTower):
    composites: ClassVar = {"gemma3": Composite("Gemma3ForConditionalGeneration", "gemma3", "gemma3_text")}
    markers: ClassVar = {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
    default_pooling = 4

    @property
    def placeholder(self) -> str | None:
        """The token whose embedding an image replaces. Files that end just before it lend their last unused one."""
        if _PLACEHOLDER in self.tokens:
            return _PLACEHOLDER
        return next((token for token in reversed(self.tokens) if str(token).startswith("<unused")), None)

    def misfit(self) -> str | None:
        return super().misfit() or (None if self.placeholder else f"the model's vocabulary lacks {_PLACEHOLDER}")

    def vision_config(self) -> Config:
        return super().vision_config() | {"vision_use_head": False}

    def config_changes(self) -> Config:
        return {"image_token_index": self.tokens.index(str(self.placeholder)), "mm_tokens_per_image": self.image_tokens}

    def named_tokens(self) -> dict[str, str]:
        named = {key.removesuffix("_index"): token for key, token in self.markers.items()}
        return named | {"image_token": str(self.placeholder)}

    def table(self) -> Iterator[Entry]:
        yield from within("", "model.vision_tower.vision_model.", self.encoder())
        norm = Tensor("soft_emb_norm.weight", "mm_soft_emb_norm.weight", (self.width,), values=minus_one)
        projection = Tensor("input_projection.weight", "mm_input_projection_weight", (self.width, self.text_width))
        yield from within("mm.", "model.multi_modal_projector.", [norm, projection])

    def processor(self) -> Config:
        size = {"height": self.image_size, "width": self.image_size}
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": size, "resample": _BILINEAR}
        return {
            "processor_class": "Gemma3Processor",
            "image_seq_length": self.image_tokens,
            "image_processor": images | self.normalization(),
        }
