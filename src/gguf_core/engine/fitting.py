"""Defaults that go by the memory which a model leaves on its card."""

import copy

from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml

from gguf_core.memory import GIB, WORKING_MEMORY

logger = init_logger(f"vllm.{__name__}")

_FEWEST_SEQUENCES = 4  # vLLM wants a cache block for each sequence, and one request alone takes this many
_SMALL_CACHE = 8 * GIB
_SMALL_BATCH = 2048  # vLLM's own default for a server on a small card
_GRAPHED_TOKENS = 2048
_PROMPT_GRAPHS = "max_prefill_cudagraph_capture_tokens"
_GRAPH_SIZES = (_PROMPT_GRAPHS, "prefill_cudagraph_capture_token_sizes")
_SHARED_GRAPH_SIZES = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")


def fit_limits(args: EngineArgs, weight_bytes: int, state_bytes: int) -> None:
    """Set the limits that the user left open. `state_bytes` is the recurrent state of one sequence."""
    if args.max_model_len is None:
        args.max_model_len = -1
        logger.info("Fitting the context length to the memory. To choose it, set --max-model-len")
    if args.max_num_seqs is not None or not state_bytes:
        return
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size
    cache_bytes = args.kv_cache_memory_bytes
    if cache_bytes is None and current_platform.is_cuda_alike():
        cache_bytes = _room(args, weight_bytes, args.gpu_memory_utilization)
        if cache_bytes < _SMALL_CACHE:
            _shorten_batches(args)
    if cache_bytes is None:
        return
    # Each drafted token keeps a state of its own, so that it can be rejected.
    drafts = (args.speculative_config or {}).get("num_speculative_tokens") or 0
    sequences = max(int(cache_bytes * ranks // (state_bytes * (1 + drafts))), _FEWEST_SEQUENCES)
    _, defaults = args.get_batch_defaults(ranks)
    if sequences < min(*defaults.values(), args.max_num_batched_tokens or sequences + 1):
        args.max_num_seqs = sequences
        logger.info(
            "Running at most %d sequences at once, since each holds %d MiB of recurrent state. "
            "To choose the number, set --max-num-seqs",
            sequences,
            state_bytes * (1 + drafts) >> 20,
        )


def capture_prompts(args: EngineArgs, weight_bytes: int) -> None:
    """Have CUDA graphs for steps with prompts, where there is memory to spare. vLLM's own end at 512 tokens, and up to
    a few thousand, Python takes longer to launch our kernels than the GPU takes to run them.
    """
    config = args.compilation_config
    if args.enforce_eager or not current_platform.is_cuda() or not hasattr(config, _PROMPT_GRAPHS):
        return
    chosen = [getattr(config, name) for name in (*_GRAPH_SIZES, *_SHARED_GRAPH_SIZES)]
    chosen += [getattr(args, name) for name in _SHARED_GRAPH_SIZES]
    if isinstance(config.cudagraph_mode, CUDAGraphMode) or any(choice is not None for choice in chosen):
        return
    if current_platform.is_device_capability_family(100):  # where vLLM's own are larger
        return
    if args.kv_cache_memory_bytes is None:
        spare = _room(args, weight_bytes, args.gpu_memory_utilization) - _SMALL_CACHE
    else:
        spare = _room(args, weight_bytes, share=1) - args.kv_cache_memory_bytes - WORKING_MEMORY
    if spare > 0:
        args.compilation_config = copy.copy(config)  # the caller may use it again
        setattr(args.compilation_config, _PROMPT_GRAPHS, _GRAPHED_TOKENS)
        logger.info(
            "Allowing CUDA graphs of up to %d tokens. To choose the number, set %s in --compilation-config",
            _GRAPHED_TOKENS,
            _PROMPT_GRAPHS,
        )


def _shorten_batches(args: EngineArgs) -> None:
    """vLLM goes by the card's size, not by what is left of it. For a 27B, batches of 8,192 tokens take 2.3 GiB."""
    if args.max_num_batched_tokens is None and args.enable_chunked_prefill is not False:
        args.max_num_batched_tokens = _SMALL_BATCH
        logger.info("Batching at most %d tokens. To choose the number, set --max-num-batched-tokens", _SMALL_BATCH)


def _room(args: EngineArgs, weight_bytes: int, share: float | None) -> float:
    """What one rank's weights and working memory leave of that `share` of its card."""
    allowed = current_platform.get_device_total_memory() * (share or 1.0)
    held = weight_bytes / (args.tensor_parallel_size * args.pipeline_parallel_size) - args.cpu_offload_gb * GIB
    return min(allowed, _free_memory() or allowed) - max(held, 0) - WORKING_MEMORY


def _free_memory() -> int | None:
    """Asked of NVML, since a CUDA context in this process would itself take half a gigabyte."""
    nvml = import_pynvml()
    try:
        nvml.nvmlInit()
        try:
            device = nvml.nvmlDeviceGetHandleByIndex(current_platform.device_id_to_physical_device_id(0))
            return int(nvml.nvmlDeviceGetMemoryInfo(device).free)
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:  # ROCm, MIG and integrated GPUs do not answer
        return None
