"""SmolVLM and Idefics3, which cut an image into tiles and add a view of the whole."""

from collections.abc import Iterator
from typing import ClassVar

from gguf_core.extensions import Config, Entry, Tensor, within
from gguf_vision.tower import Composite
from gguf_vision.towers.siglip import SiglipTower

_TILES_A_SIDE = 4  # in every published model; old files do not say
_LANCZOS = 1


class SmolVLM(SiglipTower):
    composites: ClassVar = {"llama": Composite("Idefics3ForConditionalGeneration", "idefics3", "llama")}
    markers: ClassVar = {"image_token_id": "<image>"}
    text_module = "model.text_model"

    def config_changes(self) -> Config:
        return {"scale_factor": self.pooling}

    def table(self) -> Iterator[Entry]:
        yield from within("", "model.vision_model.", self.encoder())
        shape = (self.text_width, self.width * self.pooling**2)
        yield Tensor("mm.model.fc.weight", "model.connector.modality_projection.proj.weight", shape)

    def processor(self) -> Config:
        longest_edge = self.projector.count("preproc_image_size", _TILES_A_SIDE * self.image_size)
        images = {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": longest_edge},
            "max_image_size": {"longest_edge": self.image_size},
            "resample": _LANCZOS,
        }
        return {
            "processor_class": "Idefics3Processor",
            "image_seq_len": self.image_tokens,
            "image_processor": images | self.normalization(),
        }
