"""Fill the packed layers several at a time, so that one is read while another is uploaded and a third is packed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader.weight_utils import enable_tqdm
from vllm.platforms import current_platform

from gguf_core.engine.packed import PackedMethod

GPU_THREADS = 3  # each holds about 200 MiB on the device while it packs
# Whole lines, because vLLM's prefix hides a line that is rewritten in place.
_BAR_FORMAT = "{desc}: {percentage:3.0f}% | {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n"


def fill_layers(layers: Sequence[tuple[torch.nn.Module, PackedMethod]]) -> list[torch.nn.Parameter]:
    """Returns the parameters that were filled. No two layers write to the same one."""
    gpu = torch.cuda.current_device() if current_platform.is_cuda_alike() else None

    def start_thread() -> None:
        if gpu is not None:  # on a shared stream, an upload would wait for the other threads' kernels
            torch.cuda.set_device(gpu)
            torch.cuda.set_stream(torch.cuda.Stream(gpu))

    def wait_for_gpu() -> None:
        if gpu is not None:
            torch.cuda.synchronize(gpu)

    @torch.inference_mode()
    def fill(layer: torch.nn.Module, method: PackedMethod) -> list[torch.nn.Parameter]:
        return list(method.load(layer))

    sizes = [sum(weight.source.nbytes for weight in method.weights) for _, method in layers]
    threads = 1 if gpu is None else GPU_THREADS  # a CPU dequantizes under the GIL, where more were slower
    filled = []
    wait_for_gpu()  # the parameters are zeroed on another stream
    with _progress_bar(sum(sizes)) as bar, ThreadPoolExecutor(threads, initializer=start_thread) as pool:
        for size, parameters in zip(sizes, pool.map(lambda pair: fill(*pair), layers), strict=True):
            filled += parameters
            bar.update(size)
    wait_for_gpu()
    return filled


def _progress_bar(total: int) -> tqdm:
    config = get_current_vllm_config_or_none()
    shown = total and enable_tqdm(config is None or config.load_config.use_tqdm_on_load)
    style = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "mininterval": 1, "bar_format": _BAR_FORMAT}
    return tqdm(total=total, desc="Loading GGUF weights", disable=not shown, **style)
