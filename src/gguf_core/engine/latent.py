"""A default that models with latent attention need on a CPU."""

import copy

from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from gguf_core.table import Config

_ROTATION = "rotary_embedding"


def protect_latent_attention(args: EngineArgs, config: Config) -> None:
    """vLLM's CPU kernel rotates these heads wrongly where the rope is not scaled, as in GLM-4.7-Flash. Use torch's."""
    operations = args.compilation_config.custom_ops
    if config.get("kv_lora_rank") and current_platform.is_cpu() and not any(_ROTATION in name for name in operations):
        args.compilation_config = copy.copy(args.compilation_config)  # the caller may use it again
        args.compilation_config.custom_ops = [*operations, f"-{_ROTATION}"]
