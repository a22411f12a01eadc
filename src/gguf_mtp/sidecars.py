"""Tell a model's sidecar from another model's."""

import math

from gguf_core.extensions import ModelFiles, read_floats, refusal
from gguf_mtp import assistants
from gguf_mtp.blocks import declared_blocks, holds_blocks
from gguf_mtp.families import FINAL_NORM

# A sidecar repeats its model's final norm, which tells apart models of one shape. These bound their relative distance.
SAME_WEIGHTS = 2**-10  # a checkpoint in F16 is converted with F16's rounding
RELATED_WEIGHTS = 0.05  # meant to admit a fine-tune of the sidecar's model
# They may differ between two files of one model: publishers extend the context, and drop the MTP blocks.
_FREE_KEYS = ("block_count", "nextn_predict_layers", "context_length", "rope.scaling.")


def require_match(model: ModelFiles, files: ModelFiles, max_distance: float) -> None:
    """Refuse `files` unless they hold an MTP layer that was made for `model`."""
    if difference := _difference(model, files, max_distance):
        cause = f"this belongs to another model than {model.path.name}: {difference}"
        raise refusal(files.path, cause, "Use the sidecar that was converted from the same checkpoint")
    if not assistants.is_assistant(files) and not holds_blocks(files):
        raise refusal(files.path, "this file holds no MTP layer", "Name a sidecar, such as mtp-MODEL.gguf")


def norm_distance(model: ModelFiles, files: ModelFiles) -> float:
    """How far the two final norms are apart, relative to the model's. Zero where there is nothing to compare."""
    norms = [source.tensors.get(FINAL_NORM) for source in (model, files)]
    values = [read_floats(norm) for norm in norms if norm and norm.type.name == "F32"]
    if len(values) < 2 or assistants.is_assistant(files):
        return 0.0
    own, other = values
    return math.dist(own, other) / (math.hypot(*own) or 1.0) if len(own) == len(other) else math.inf


def _difference(model: ModelFiles, files: ModelFiles, max_distance: float) -> str | None:
    sizes = [table.shape[0] for source in (model, files) if (table := source.tensors.get("token_embd.weight"))]
    vocabularies = f"its vocabulary has {sizes[1]} tokens, not {sizes[0]}" if len(set(sizes)) > 1 else None
    if assistants.is_assistant(files):
        return assistants.difference(model, files) or vocabularies
    name = model.architecture
    if files.architecture != name:
        return f"its architecture is {files.architecture!r:.60}, not {name!r}"
    if (layers := declared_blocks(files).start) != declared_blocks(model).start:
        return f"it follows {layers} layers, not {declared_blocks(model).start}"
    for key in model.metadata:
        if key.startswith(f"{name}.") and not key.removeprefix(f"{name}.").startswith(_FREE_KEYS):
            own, other = model.metadata[key], files.metadata.get(key)
            if type(own) is type(other) is int and own != other:
                return f"its {key} is {other}, not {own}"
    if vocabularies:
        return vocabularies
    if not (distance := norm_distance(model, files)) <= max_distance:
        return f"the shapes agree, but its {FINAL_NORM} differs by {distance:.1%}"
    return None
