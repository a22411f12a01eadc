"""The SigLIP encoder, which takes square images of one size. Gemma 3 and SmolVLM both pool its patches."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import Config, Entry, Tensor, layer_norm, linear, within
from gguf_vision.tower import CHANNELS, Tower


class SiglipTower(Tower):
    default_pooling: ClassVar[int | None] = None

    @property
    def image_size(self) -> int:
        if (size := self.projector.count("image_size")) < self.patch_size:
            raise self.projector.refusal("image_size", f"is {size}, less than one patch")
        return size

    @property
    def pooling(self) -> int:
        """The patches that make one token, along each side."""
        side = self.image_size // self.patch_size
        return self.divisor("projector.scale_factor", side, self.default_pooling)

    @property
    def image_tokens(self) -> int:
        return (self.image_size // self.patch_size // self.pooling) ** 2

    def vision_config(self) -> Config:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward_width,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "image_size": self.image_size,
            "patch_size": self.patch_size,
            "layer_norm_eps": self.epsilon,
            "hidden_act": "gelu_pytorch_tanh",
        }

    def encoder(self) -> Iterator[Entry]:
        width, patch, patches = self.width, self.patch_size, (self.image_size // self.patch_size) ** 2
        yield Tensor("v.patch_embd.weight", "embeddings.patch_embedding.weight", (width, CHANNELS, patch, patch))
        yield Tensor("v.patch_embd.bias", "embeddings.patch_embedding.bias", (width,))
        yield Tensor("v.position_embd.weight", "embeddings.position_embedding.weight", (patches, width))
        for index in range(self.depth):
            yield from within(f"v.blk.{index}.", f"encoder.layers.{index}.", self._block())
        yield from layer_norm("v.post_ln", "post_layernorm", width)

    def _block(self) -> Iterator[Entry]:
        width = self.width
        for number in (1, 2):
            yield from layer_norm(f"ln{number}", f"layer_norm{number}", width)
        for part in ("q", "k", "v", "out"):
            yield from linear(f"attn_{part}", f"self_attn.{part}_proj", (width, width), bias=True)
        yield from self.mlp("fc1", "fc2")
