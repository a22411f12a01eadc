"""Drafters that are models of their own, such as Gemma 4's. They repeat none of their target's weights."""

from gguf_core.extensions import ModelFiles, all_drafters

# A drafter reads its target's cache, so these must agree.
_CACHE_KEYS = ("attention.key_length", "attention.key_length_swa")


def is_assistant(files: ModelFiles) -> bool:
    return files.architecture in all_drafters()


def targets() -> list[str]:
    """The architectures that have such a drafter."""
    return [str(family.drafts_for) for family in all_drafters().values()]


def difference(model: ModelFiles, assistant: ModelFiles) -> str | None:
    own, other = model.architecture, assistant.architecture
    if (target := all_drafters()[other].drafts_for) != own:
        return f"it drafts for {target}, not for {own}"
    for key, own_key in {"embedding_length_out": "embedding_length", **{key: key for key in _CACHE_KEYS}}.items():
        value, expected = assistant.metadata.get(f"{other}.{key}"), model.metadata.get(f"{own}.{own_key}")
        if value != expected:
            return f"its {other}.{key} is {value!r:.60}, not {expected!r:.60}"
    return None
