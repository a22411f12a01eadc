"""Defaults that let a large model start on a small card."""

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml

from gguf_core.memory import GIB, WORKING_MEMORY

logger = init_logger(f"vllm.{__name__}")

_FEWEST_SEQUENCES = 4  # vLLM wants a cache block for each sequence, and one request alone takes this many
_SMALL_CACHE = 8 * GIB
_SMALL_BATCH = 2048  # vLLM's own default for a server on a small card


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
        resident = max(weight_bytes / ranks - args.cpu_offload_gb * GIB, 0)
        cache_bytes = _usable_memory(args) - resident - WORKING_MEMORY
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


def _shorten_batches(args: EngineArgs) -> None:
    """vLLM goes by the card's size, not by what is left of it. For a 27B, batches of 8,192 tokens take 2.3 GiB."""
    if args.max_num_batched_tokens is None and args.enable_chunked_prefill is not False:
        args.max_num_batched_tokens = _SMALL_BATCH
        logger.info("Batching at most %d tokens. To choose the number, set --max-num-batched-tokens", _SMALL_BATCH)


def _usable_memory(args: EngineArgs) -> float:
    allowed = current_platform.get_device_total_memory() * (args.gpu_memory_utilization or 1.0)
    return min(allowed, _free_memory() or allowed)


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
