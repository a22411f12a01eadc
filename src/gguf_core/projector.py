"""Which projector (mmproj) is served with a model. What a projector holds is an extension's business."""

import logging

from gguf_core.errors import GGUFError, refusal
from gguf_core.extensions import Extension, installed, projector_type
from gguf_core.families import config_of
from gguf_core.files import ModelFiles
from gguf_core.references import Source
from gguf_core.references.choosing import listed
from gguf_core.references.companions import model_width

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM prints only its own loggers

OPTION = "mmproj"
_NAMING = f"""--model-loader-extra-config '{{"{OPTION}": "FILE"}}'"""
_TEXT_ONLY = "To serve text alone, add --language-model-only"


def choose_projector(source: Source, named: Source | None = None) -> Source | None:
    """The audited projector, which may still be on the Hub. If one is there but of no use, the log says why."""
    model, objections = source.model, {}
    config = config_of(model)

    def fits(projector: ModelFiles) -> bool:
        if objection := _unusable(projector) or _misfit(model, projector):
            objections[projector.path] = objection
        return not objection

    if named and not _unusable(named.model) and (misfit := _misfit(model, named.model)):
        cause = f"this is not the projector of {model.path.name}: {misfit}"
        raise refusal(named.model.path, cause, "Name the one that was converted from the same checkpoint")
    try:
        found = list(filter(fits, [named.model])) if named else source.projectors(fits)
        if len(found) == 1 and (extension := _reader(found[0])):
            extension.configure(config, model, found[0])
            extension.weights(model, found[0])
    except GGUFError as error:
        raise type(error)(f"{error} {_TEXT_ONLY}.") from None
    if len(found) > 1:
        cause = f"several projectors fit it, and their names do not decide: {listed(files.path for files in found)}"
        raise refusal(model.path, cause, f"Name one with {_NAMING}. {_TEXT_ONLY}")
    if objections and not found:
        reasons = listed(f"{path} ({objection})" for path, objection in objections.items())
        logger.warning("Serving text only. Passing over %s", reasons)
    return Source(found[0], (named or source).store) if found else None


def _reader(projector: ModelFiles) -> Extension | None:
    return next((each for each in installed().values() if projector_type(projector) in each.projector_types), None)


def _unusable(projector: ModelFiles) -> str | None:
    if projector.metadata.get("clip.has_audio_encoder") and not projector.metadata.get("clip.has_vision_encoder"):
        return "it is for audio, which is not supported"
    if not (known := sorted(kind for extension in installed().values() for kind in extension.projector_types)):
        return "the plugin gguf_vision is not loaded: add it to VLLM_PLUGINS"
    if not _reader(projector):
        return f"its type, {projector_type(projector)!r:.60}, is not one of {listed(known)}"
    return None


def _misfit(model: ModelFiles, projector: ModelFiles) -> str | None:
    if (width := projector.metadata.get("clip.vision.projection_dim")) != model_width(model):
        return f"it is for a model of width {width!r:.20}, not {model_width(model)}"
    extension = _reader(projector)
    return extension.misfit(model, projector) if extension else None
