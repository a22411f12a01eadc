"""Llama 4's tower. It sees an image as square tiles, and an adapter joins the patches of each small square."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import Config, Entry, Tensor, layer_norm, linear, within
from gguf_vision.tower import CHANNELS, Composite
from gguf_vision.towers.siglip import SiglipTower


class Llama4(SiglipTower):
    composites: ClassVar = {"llama4": Composite("Llama4ForConditionalGeneration", "llama4", "llama4_text")}
    markers: ClassVar = {
        "boi_token_index": "<|image_start|>",
        "eoi_token_index": "<|image_end|>",
        "image_token_index": "<|patch|>",
    }
    text_module = "model"  # vLLM moves a text model's names itself
    default_pooling = 2

    @property
    def adapter_width(self) -> int:
        return self.shape("mm.model.mlp.1.weight", 2)[0]

    def vision_config(self) -> Config:
        config = super().vision_config()
        epsilon = config.pop("layer_norm_eps")
        return config | {
            "norm_eps": epsilon,
            "hidden_act": "gelu",
            "pixel_shuffle_ratio": 1 / self.pooling,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},  # not in the file; as published
            **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), self.adapter_width),
        }

    def table(self) -> Iterator[Entry]:
        yield from within("v.", "vision_model.", self._encoder())
        adapter, module = self.adapter_width, "vision_model.vision_adapter.mlp"
        yield Tensor("mm.model.mlp.1.weight", f"{module}.fc1.weight", (adapter, self.width * self.pooling**2))
        yield Tensor("mm.model.mlp.2.weight", f"{module}.fc2.weight", (adapter, adapter))
        yield Tensor("mm.model.fc.weight", "multi_modal_projector.linear_1.weight", (self.text_width, adapter))

    def _encoder(self) -> Iterator[Entry]:
        width, patches = self.width, (self.image_size // self.patch_size) ** 2
        yield Tensor("patch_embd.weight", "patch_embedding.linear.weight", (width, CHANNELS * self.patch_size**2))
        yield Tensor("class_embd", "class_embedding", (width,))
        yield Tensor("position_embd.weight", "positional_embedding_vlm", (patches + 1, width))
        for place in ("pre", "post"):
            yield from layer_norm(f"{place}_ln", f"layernorm_{place}", width)
        for index in range(self.depth):
            yield from within(f"blk.{index}.", f"model.layers.{index}.", self._block())

    def _block(self) -> Iterator[Entry]:
        width = self.width
        yield from layer_norm("ln1", "input_layernorm", width)
        # Since it knows Gemma 4, the converter gives the second norm that tower's name for it.
        second = "ln2" if self.projector.has_tensor("v.blk.0.ln2.weight") else "attn_post_norm"
        yield from layer_norm(second, "post_attention_layernorm", width)
        for part in ("q", "k", "v", "out"):
            yield from linear(f"attn_{part}", f"self_attn.{part[0]}_proj", (width, width), bias=True)
        yield from self.mlp("fc1", "fc2")

    def processor(self) -> Config:
        size = {"height": self.image_size, "width": self.image_size}
        return {
            "processor_class": "Llama4Processor",
            "chat_template": None,  # else this class's own would win over the file's
            "patch_size": self.patch_size,
            "pixel_shuffle_ratio": 1 / self.pooling,
            "image_processor": {"image_processor_type": "Llama4ImageProcessor", "size": size} | self.normalization(),
        }
