"""The entry point that vLLM calls in each of its processes, whatever the model."""

import os

_MAX_TOKENS_VARIABLE = "VLLM_GGUF_MMQ_MAX_TOKENS"


def register() -> None:
    """Teach vLLM to recognise a GGUF file. The rest is imported only when one is served."""
    from vllm import envs

    from gguf_core.engine.patches import claim_gguf_references

    envs.environment_variables[_MAX_TOKENS_VARIABLE] = lambda: os.getenv(_MAX_TOKENS_VARIABLE)
    claim_gguf_references()
