"""Join a model and its projector into the multimodal checkpoint that they were converted from."""

import logging
from dataclasses import replace

from gguf_core.extensions import (
    Config,
    Extension,
    ModelFiles,
    Request,
    Tensor,
    Unused,
    Weight,
    plan_weights,
    projector_type,
)
from gguf_vision.tower import Tower
from gguf_vision.towers import TOWERS

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM prints only its own loggers

_AUDIO = (Unused("a."), Unused("mm.a."))


class Vision(Extension):
    projector_types = TOWERS.keys()

    def misfit(self, model: ModelFiles, projector: ModelFiles) -> str | None:
        return _tower(model, projector).misfit()

    def choose(self, model: ModelFiles, request: Request) -> ModelFiles | None:
        if not (projector := request.projector) or projector_type(projector) not in TOWERS:
            return None
        audio = "Its audio tower is not served." if projector.metadata.get("clip.has_audio_encoder") else ""
        notes = " ".join(filter(None, (_tower(model, projector).limits(), audio)))
        logger.info("Serving images with the projector %s%s", projector.path, notes and f". {notes}")
        return projector

    def configure(self, config: Config, model: ModelFiles, files: ModelFiles) -> Config:
        return _tower(model, files).config(config)

    def settings(self, model: ModelFiles, files: ModelFiles) -> dict[str, Config]:
        tower = _tower(model, files)
        return {
            "processor_config.json": tower.processor(),
            "tokenizer_config.json": {"extra_special_tokens": dict(tower.named_tokens())},
        }

    def weights(self, model: ModelFiles, files: ModelFiles) -> dict[str, Weight]:
        # A tower multiplies thousands of patches at once, where dense weights are the faster.
        table = (replace(e, dense=True) if isinstance(e, Tensor) else e for e in _tower(model, files).table())
        return plan_weights(files, [*table, *_AUDIO])

    def text_module(self, files: ModelFiles) -> str:
        return TOWERS[projector_type(files)].text_module


def _tower(model: ModelFiles, projector: ModelFiles) -> Tower:
    return TOWERS[projector_type(projector)](model, projector)
