"""One name for a layer, whether a checkpoint, a native model or the Transformers back end says it."""

_WRAPPERS = frozenset({"model", "draft_model", "language_model", "text_model"})

FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""vLLM's fused layers, with the checkpoint's weights that they stack."""


def canonical(name: str) -> str:
    """Drop the enclosing modules, which each implementation nests in its own way."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
