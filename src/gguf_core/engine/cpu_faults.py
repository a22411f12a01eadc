"""Defaults and refusals that steer around faults of vLLM's CPU back end. Checkpoints meet the same faults."""

import copy
import platform
from collections.abc import Iterator

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from gguf_core.errors import refusal
from gguf_core.files import ModelFiles
from gguf_core.plan import Plan

logger = init_logger(f"vllm.{__name__}")

_ROTATION = "rotary_embedding"
_LOOKUP_METHODS = ("ngram", "[ngram]", "suffix")


def avoid_cpu_faults(args: EngineArgs, model: ModelFiles, plan: Plan, is_recurrent: bool) -> None:
    if is_recurrent and not HAS_TRITON:
        _protect_recurrent_state(args, model, plan)
    if not current_platform.is_cpu():
        return
    for cause, remedy in _parallel_faults(args, plan):
        raise refusal(model.path, cause, remedy)
    operations = args.compilation_config.custom_ops
    if "kv_lora_rank" in plan.config and not any(_ROTATION in name for name in operations):
        # The kernel rotates latent heads wrongly. Models with unscaled rope reach it, such as GLM-4.7-Flash.
        args.compilation_config = copy.copy(args.compilation_config)  # the caller may use it again
        args.compilation_config.custom_ops = [*operations, f"-{_ROTATION}"]


def _protect_recurrent_state(args: EngineArgs, model: ModelFiles, plan: Plan) -> None:
    """Without Triton, vLLM falls back on an older runner, which cannot always copy such a state."""
    drafting = args.speculative_config or {}
    # A step without drafts resumes from the state before the last accepted ones. Only look-ups have such steps.
    if (method := drafting.get("method") or drafting.get("model")) in _LOOKUP_METHODS:
        cause = f"on this platform, vLLM gives wrong text when the method {method!r} drafts for a recurrent model"
        raise refusal(model.path, cause, 'Use "method": "mtp", or leave out the speculative config')
    if args.enable_prefix_caching is not None:
        return
    if "mamba_n_heads" in plan.config and current_platform.is_cpu():
        args.enable_prefix_caching = False  # or the first long prompt ends the engine
        logger.info("Not caching prefixes: on this platform, vLLM cannot save Mamba's state within a prompt")
    elif drafting:
        args.enable_prefix_caching = False  # or the first request ends the engine
        logger.info("Not caching prefixes: with drafts, vLLM needs Triton to copy a recurrent state")


def _parallel_faults(args: EngineArgs, plan: Plan) -> Iterator[tuple[str, str]]:
    if args.pipeline_parallel_size > 1 and not HAS_TRITON and platform.machine() == "x86_64":
        # The older runner allocates a pipeline's buffers only in the warm-up run for compiling.
        if args.enforce_eager or args.enable_lora:
            flags = "--enforce-eager or --enable-lora"
            cause = f"on this platform, vLLM fails at the first request of a pipeline with {flags}"
            yield cause, "Leave that flag out, or use --tensor-parallel-size"
        if args.speculative_config:
            yield "on this platform, vLLM cannot start a pipeline with a drafter", "Use --tensor-parallel-size"
    if args.data_parallel_size > 1 and plan.experts:
        yield "on a CPU, vLLM cannot share experts under --data-parallel-size", "Use --tensor-parallel-size"
