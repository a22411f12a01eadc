"""The entry point that vLLM calls in each of its processes, whatever the model."""

import functools
import os

_MAX_TOKENS_VARIABLE = "VLLM_GGUF_MMQ_MAX_TOKENS"


def register() -> None:
    """Teach vLLM to recognise a GGUF file. The rest is imported only when one is served."""
    from vllm import envs

    from gguf_core.engine import patches, versions

    for name in (_MAX_TOKENS_VARIABLE, versions.ANY_VERSION_VARIABLE):
        envs.environment_variables[name] = functools.partial(os.getenv, name)
    if versions.is_supported():
        patches.claim_gguf_references()
    else:
        patches.refuse_gguf_references(versions.refuse_if_gguf)
