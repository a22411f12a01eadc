"""Decide at each start whether an MTP layer drafts, and from which file."""

import logging
from dataclasses import replace

from gguf_core.extensions import (
    Config,
    Extension,
    GGUFError,
    ModelFiles,
    Request,
    Role,
    Source,
    Unused,
    Weight,
    config_of,
    plan_weights,
    refusal,
    role_of,
)
from gguf_mtp import assistants, sidecars
from gguf_mtp.blocks import declared_blocks, holds_blocks, without_trunk
from gguf_mtp.families import DRAFTERS, FINAL_NORM

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM prints only its own loggers

FLAG = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""


class MTP(Extension):
    draft_method = "mtp"

    def choose(self, model: ModelFiles, request: Request) -> ModelFiles | None:
        supported = sorted([*DRAFTERS, *assistants.targets()])
        named, is_supported = request.draft_files, model.architecture in supported
        if named and role_of(named) == Role.SIDECAR:
            if request.draft_method not in (None, self.draft_method):
                raise refusal(named.path, "this is an MTP sidecar, not a whole model", 'Use "method": "mtp"')
        elif request.draft_method != self.draft_method:
            if not request.speculates and is_supported and holds_blocks(model):
                logger.info("%s has an MTP layer. To decode faster with it, add %s", model.path, FLAG)
            return None
        if not is_supported:
            cause = f"MTP is supported for {', '.join(supported)}, not for {model.architecture}"
            raise refusal(model.path, cause, 'Leave out the speculative config, or use "method": "ngram"')
        files = _checked(model, named) if named else _nearest(model)
        logger.info("Drafting with the MTP layer in %s", files.path)
        return files

    def configure(self, config: Config, model: ModelFiles, files: ModelFiles) -> Config:
        if assistants.is_assistant(files):
            return config
        return config | {DRAFTERS[files.architecture].count_key: len(declared_blocks(files))}

    def weights(self, model: ModelFiles, files: ModelFiles) -> dict[str, Weight]:
        if assistants.is_assistant(files):
            return {}
        tensors = dict(without_trunk(files).tensors)
        if final_norm := files.tensors.get(FINAL_NORM) or model.tensors.get(FINAL_NORM):
            tensors[FINAL_NORM] = final_norm
        table = DRAFTERS[model.architecture].table(config_of(model), len(declared_blocks(files)), files)
        return plan_weights(replace(files, tensors=tensors), [*table, Unused(FINAL_NORM)])


def _checked(model: ModelFiles, named: ModelFiles) -> ModelFiles:
    sidecars.require_match(model, named, sidecars.RELATED_WEIGHTS)
    if sidecars.norm_distance(model, named) > sidecars.SAME_WEIGHTS:
        logger.warning("%s was made for other weights than %s, so fewer drafts may be accepted", named.path, model.path)
    return named


def _nearest(model: ModelFiles) -> ModelFiles:
    if holds_blocks(model):
        return model
    passed_over = []

    def fits(sidecar: ModelFiles) -> bool:
        try:
            sidecars.require_match(model, sidecar, sidecars.SAME_WEIGHTS)
        except GGUFError as error:
            passed_over.append(error)
            return False
        return True

    if found := Source(model).sidecars(fits):
        return found[0]  # all of them were made for these weights
    lack = "declares an MTP layer but lacks its tensors" if declared_blocks(model) else "has no MTP layer"
    remedy = (
        "Use a file that has the layer, put the model's sidecar (mtp-*.gguf) beside it or in MTP/, "
        'or name one with "model" in the speculative config'
    )
    error = refusal(model.path, f"the file {lack}, and no sidecar of it was found", remedy)
    raise GGUFError("\nPassed over ".join(map(str, [error, *passed_over])))
