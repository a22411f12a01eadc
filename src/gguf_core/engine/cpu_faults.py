"""Defaults that steer some families around faults of vLLM's CPU back end. Their checkpoints meet the same faults."""

import copy

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from gguf_core.table import Config

logger = init_logger(f"vllm.{__name__}")

_ROTATION = "rotary_embedding"


def avoid_cpu_faults(args: EngineArgs, config: Config) -> None:
    if not current_platform.is_cpu():
        return
    operations = args.compilation_config.custom_ops
    if "kv_lora_rank" in config and not any(_ROTATION in name for name in operations):
        # The kernel rotates latent heads wrongly. Models with unscaled rope reach it, such as GLM-4.7-Flash.
        args.compilation_config = copy.copy(args.compilation_config)  # the caller may use it again
        args.compilation_config.custom_ops = [*operations, f"-{_ROTATION}"]
    if "mamba_n_heads" in config and args.enable_prefix_caching is None and not HAS_TRITON:
        args.enable_prefix_caching = False  # or the first long prompt ends the engine
        logger.info("Not caching prefixes: on this platform, vLLM cannot save Mamba's state within a prompt")
