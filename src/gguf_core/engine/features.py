"""Settle vLLM's other features for a GGUF model: the defaults that it needs, and what cannot work."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform

from gguf_core.adapters import dense_targets
from gguf_core.decoder import EMBEDDING, HEAD
from gguf_core.errors import refusal
from gguf_core.files import ModelFiles
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.plan import Plan

logger = init_logger(f"vllm.{__name__}")

_POOLING_TYPES = {0: None, 1: "MEAN", 2: "CLS", 3: "LAST"}
_GATHERING = "allgather_reducescatter"
_LEAVE_OUT = "Leave it out"


def settle_features(args: EngineArgs, model: ModelFiles, plan: Plan) -> None:
    _choose_pooling(args, model)
    for cause, remedy in _conflicts(args, model, plan):
        raise refusal(model.path, cause, remedy)
    if plan.has_packed_experts:
        args.all2all_backend = _GATHERING  # "auto" may choose one that only vLLM's own expert kernels can use
        if args.enable_lora and not args.lora_target_modules:
            args.lora_target_modules = dense_targets(plan)
            logger.info("LoRA adapts every layer but the quantized experts: %s", ", ".join(args.lora_target_modules))


def _choose_pooling(args: EngineArgs, model: ModelFiles) -> None:
    """A file that names a pooling type is an embedding model, unless the user asks for something else."""
    keys = Hyperparameters(model)
    if not keys.flag("attention.causal", True):
        raise refusal(model.path, "its attention is not causal, which is not supported", "Serve its checkpoint")
    number = keys.count("pooling_type", 0, minimum=0)
    if number not in _POOLING_TYPES:
        raise refusal(model.path, f"the pooling type {number} is not supported", "Serve its checkpoint")
    if not (pooling := _POOLING_TYPES[number]) or args.runner not in ("auto", "pooling"):
        return
    args.runner, pooler = "pooling", args.pooler_config or PoolerConfig()
    if not pooler.seq_pooling_type:  # `pooling_type` has by now been copied to where it belongs
        args.pooler_config = dataclasses.replace(pooler, pooling_type=None, seq_pooling_type=pooling)
        logger.info("Serving embeddings, with the file's pooling: %s", pooling)


def _conflicts(args: EngineArgs, model: ModelFiles, plan: Plan) -> Iterator[tuple[str, str]]:
    """The cause and the remedy of each flag that does not fit the file."""
    if args.quantization_config:
        yield "--quantization-config does not fit a GGUF file", _LEAVE_OUT
    if args.weight_transfer_config:
        yield "--weight-transfer-config cannot update the weights of a GGUF file", "Train on the checkpoint"
    if args.convert == "classify":
        yield "--convert classify needs a classifier, which is not read from a GGUF file", "Serve the checkpoint"
    head = model.tensors.get(HEAD) or model.tensors[EMBEDDING]
    if not head.type.is_float and args.runner != "pooling":
        yield from _head_conflicts(args)
    if plan.has_packed_experts:
        yield from _expert_conflicts(args, plan)


def _head_conflicts(args: EngineArgs) -> Iterator[tuple[str, str]]:
    overrides: dict[str, Any] = args.hf_overrides if isinstance(args.hf_overrides, dict) else {}
    if overrides.get("head_dtype") not in (None, "model", args.dtype):
        yield "head_dtype in --hf-overrides does not fit a quantized head", _LEAVE_OUT
    if (args.speculative_config or {}).get("draft_lm_head_quantization"):
        yield "draft_lm_head_quantization does not fit a head that is quantized already", _LEAVE_OUT


def _expert_conflicts(args: EngineArgs, plan: Plan) -> Iterator[tuple[str, str]]:
    for flag in ("enable_eplb", "enable_elastic_ep", "enable_dbo", "ubatch_size"):
        if getattr(args, flag):
            yield f"--{flag.replace('_', '-')} does not work with quantized experts", _LEAVE_OUT
    if args.all2all_backend not in ("auto", "naive", "pplx", _GATHERING):  # vLLM maps the second and third to the last
        yield f"--all2all-backend {args.all2all_backend} does not work with quantized experts", f"Use {_GATHERING}"
    if args.dtype in ("float", "float32") and current_platform.is_cuda_alike():
        yield "on a GPU, quantized experts do not run in float32", "Use --dtype bfloat16 or float16"
    if any(target.rpartition(".")[2] == "experts" for target in args.lora_target_modules or ()):
        yield "LoRA cannot adapt quantized experts", "Take `experts` out of --lora-target-modules"
    experts = min(weight.entry.shape[0] for weight in plan.experts)
    ranks = args.tensor_parallel_size * args.data_parallel_size
    if args.enable_expert_parallel and ranks > experts:
        yield f"--enable-expert-parallel cannot share {experts} experts among {ranks} ranks", "Use fewer ranks"
