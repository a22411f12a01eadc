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

            point_at_snapshot(engine_args)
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


def keep_prompts_unsplit(config: VllmConfig) -> None:
    """FlashAttention 3 splits every step that is small enough for a CUDA graph, into buffers of a gigabyte or more at
    2,048 tokens. vLLM leaves no room for them, and only a graph that includes attention needs them.
    """
    from vllm.platforms import current_platform

    graphed_tokens = getattr(config.compilation_config, "max_prefill_cudagraph_capture_tokens", None) or 0
    if graphed_tokens > 512 and current_platform.is_cuda() and current_platform.is_device_capability_family(90):
        _limit_attention_splits()


@functools.cache
def _limit_attention_splits() -> None:
    from vllm.config import CUDAGraphMode
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    original = FlashAttentionMetadataBuilder.build

    @functools.wraps(original)
    def build(builder: Any, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        graphs, decoded = builder.compilation_config, 1 + builder.vllm_config.num_speculative_tokens
        builder.max_cudagraph_size = graphs.max_cudagraph_capture_size
        if common_attn_metadata.max_query_len > decoded and graphs.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL:
            builder.max_cudagraph_size = (graphs.max_decode_cudagraph_capture_requests or 0) * decoded
        return original(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)

    FlashAttentionMetadataBuilder.build = build


def mend_older_runner(config: VllmConfig) -> None:
    """In this worker, mend what fails without Triton. vLLM 0.36 no longer has the runner in question."""
    from vllm.triton_utils import HAS_TRITON

    if HAS_TRITON or getattr(config, "use_v2_model_runner", True):
        return
    if config.model_config.is_hybrid and config.device_config.device_type == "cpu":
        _mend_convolution_of_one_token()
    if config.speculative_config:
        _mend_sampling_of_drafts()
    if config.lora_config:
        _mend_scoring_of_prompts()
        _mend_requests_without_adapter()


@functools.cache
def _mend_convolution_of_one_token() -> None:
    """The CPU kernel checks a stride that means nothing for a lone token. A prompt of one would end the engine."""
    from vllm import _custom_ops as ops

    original = ops.causal_conv1d_fwd_cpu

    @functools.wraps(original)
    def convolve(x: Any, *args: Any, **kwargs: Any) -> Any:
        return original(x.as_strided(x.shape, (x.stride(0), len(x))) if x.shape[1:] == (1,) else x, *args, **kwargs)

    ops.causal_conv1d_fwd_cpu = convolve


def _mend_sampling_of_drafts() -> None:
    """Without Triton, vLLM 0.32 leaves the temperature, top-k and top-p of drafted positions uninitialized."""
    from vllm.v1.sample import rejection_sampler

    def expand(x: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0) -> Any:
        counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
        return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)

    rejection_sampler.expand_batch_to_tokens = expand


@functools.cache
def _mend_scoring_of_prompts() -> None:
    """The older runner tells the head's LoRA of one row for each request, and then passes it a prompt's rows.

    On a CPU that ends the engine, unless the request is alone. So each prompt is scored as if it were.
    """
    import numpy as np
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    original = GPUModelRunner._get_prompt_logprobs_dict

    @functools.wraps(original)
    def score(runner: Any, hidden_states: Any, num_scheduled_tokens: dict[str, int]) -> dict[str, Any]:
        if not runner.lora_config:
            return original(runner, hidden_states, num_scheduled_tokens)
        requests = runner.input_batch.req_ids
        lengths = np.array([num_scheduled_tokens[request] for request in requests])
        scores: dict[str, Any] = {}
        for request in [request for request in requests if request in runner.num_prompt_logprobs]:
            runner.set_active_loras(runner.input_batch, lengths, np.array([int(r == request) for r in requests]))
            scores |= original(runner, hidden_states, {request: num_scheduled_tokens[request]})
        return scores

    GPUModelRunner._get_prompt_logprobs_dict = score


@functools.cache
def _mend_requests_without_adapter() -> None:
    """Their slot is -1, which vLLM 0.32's LoRA for CPUs takes for the last: they would get another request's."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    def masked(expand: Callable[..., None]) -> Callable[..., None]:
        def wrapper(inputs: Any, weights: Any, output: Any, slots: Any, *args: Any, **kwargs: Any) -> None:
            expand(inputs.masked_fill(slots[:, None] < 0, 0), weights, output, slots, *args, **kwargs)

        return wrapper

    for module in (lora_ops, punica_cpu):
        for name in ("bgmv_expand", "bgmv_expand_slice"):
            setattr(module, name, masked(getattr(module, name)))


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
