"""One name for a layer, whether a checkpoint, a native model or the Transformers back end says it."""

_WRAPPERS = frozenset({"model", "draft_model", "language_model", "text_model", "transformer", "mtp_block"})
# Where vLLM or a checkpoint has a word of its own for a module.
_SYNONYMS = {"attn": "self_attn", "mixer": "mamba", "wte": "embed_tokens", "embedding": "embed_tokens"}

FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
"""vLLM's fused layers, with the checkpoint's weights that they stack."""


def canonical(name: str) -> str:
    """Drop the enclosing modules, which each implementation nests in its own way."""
    return ".".join(_SYNONYMS.get(part, part) for part in name.split(".") if part not in _WRAPPERS)
