"""Every change that we make to vLLM, where it has no registry to use instead."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.engine import arg_utils

from gguf_core.engine.claiming import names_gguf_model
from gguf_core.references import HubOptions, is_gguf_reference


@functools.cache
def claim_gguf_references() -> None:
    """Point the engine's arguments at a snapshot, just before vLLM first reads the model."""
    _wrap_config_builders(_after_rewriting)

    # Offline, vLLM takes whatever is not an existing path for a Hub repository.
    get_model_path = arg_utils.get_model_path

    @functools.wraps(get_model_path)
    def keep_gguf_reference(model: str, revision: str | None = None) -> Any:
        return model if is_gguf_reference(model, HubOptions(revision)) else get_model_path(model, revision)

    arg_utils.get_model_path = keep_gguf_reference


def _after_rewriting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(engine_args: arg_utils.EngineArgs, *args: Any, **kwargs: Any) -> Any:
        if names_gguf_model(engine_args):
            from gguf_core.engine.arguments import point_at_snapshot
            from gguf_core.engine.features import settle_features

            point_at_snapshot(engine_args)
            settle_features(engine_args)
        config = method(engine_args, *args, **kwargs)
        if isinstance(config, VllmConfig) and config.model_config.quantization == "gguf":
            from gguf_core.engine.workers import attach_recipes

            attach_recipes(config)
        return config

    return wrapper


@functools.cache
def refuse_gguf_references(refuse_if_gguf: Callable[[str], None]) -> None:
    """The only patch on a release of vLLM that we do not support."""

    def after_checking(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(engine_args: arg_utils.EngineArgs, *args: Any, **kwargs: Any) -> Any:
            refuse_if_gguf(engine_args.model)
            return method(engine_args, *args, **kwargs)

        return wrapper

    _wrap_config_builders(after_checking)


def _wrap_config_builders(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    for name in ("create_engine_config", "create_model_config"):
        setattr(arg_utils.EngineArgs, name, wrap(getattr(arg_utils.EngineArgs, name)))


@functools.cache
def claim_adapters(load_adapter: Callable[..., Any]) -> None:
    """In this worker, have `load_adapter` wrap the loading of a GGUF model's LoRA adapters."""
    from vllm.lora.worker_manager import WorkerLoRAManager

    original = WorkerLoRAManager._load_adapter

    @functools.wraps(original)
    def load(worker: Any, lora_request: Any) -> Any:
        manager = worker._adapter_manager
        source = getattr(manager.model.config, "quantization_config", None) or {}
        if source.get("quant_method") != "gguf":
            return original(worker, lora_request)
        return load_adapter(functools.partial(original, worker), lora_request, manager, source)

    WorkerLoRAManager._load_adapter = load


def mend_sampling_of_drafts() -> None:
    """Without Triton, vLLM 0.32 leaves the temperature, top-k and top-p of drafted positions uninitialized."""
    from vllm.v1.sample import rejection_sampler

    def expand(x: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0) -> Any:
        counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
        return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)

    rejection_sampler.expand_batch_to_tokens = expand


@contextlib.contextmanager
def embeddings_built_with(quant_config: Any) -> Iterator[None]:
    """Give `quant_config` to every embedding and head. Some models build theirs without one."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    original = VocabParallelEmbedding.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.arguments["quant_config"] = quant_config
        original(*call.args, **call.kwargs)

    VocabParallelEmbedding.__init__ = initialize
    try:
        yield
    finally:
        VocabParallelEmbedding.__init__ = original
