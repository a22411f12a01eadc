"""On a nearly full card, embedding tables move to the host, where llama.cpp always keeps them."""

import sys
from collections.abc import Iterable

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.offloader.uva import UVAOffloader

from gguf_core.engine.linear import GGUFEmbeddingMethod
from gguf_core.engine.packed import PackedMethod
from gguf_core.memory import GIB

logger = init_logger(f"vllm.{__name__}")

# Of what is free after the load, vLLM took 4.7 GiB for a 27B before any went to the KV cache.
_NEARLY_FULL = 6 * GIB


def spare_the_card(layers: Iterable[tuple[torch.nn.Module, PackedMethod]]) -> None:
    """A token reads one row, which the GPU fetches over the bus. A table that is also the head is read whole."""
    tables = [
        layer
        for layer, method in layers
        if isinstance(method, GGUFEmbeddingMethod) and not (method.tied or isinstance(layer, ParallelLMHead))
    ]
    if not (tables and tables[0].weight.is_cuda):
        return
    config = get_current_vllm_config_or_none()
    if config and config.model_config.enable_sleep_mode:  # its pool would not give the memory back
        return
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if free < _NEARLY_FULL and (moved := move_to_host(tables)):
        logger.info("Keeping %d MiB of embeddings in host memory, since the GPU is nearly full", moved >> 20)


def move_to_host(tables: Iterable[torch.nn.Module]) -> int:
    """Returns the bytes moved: none where the GPU cannot read the host's memory."""
    offloader = UVAOffloader(sys.maxsize)
    if offloader.uva_offloading:
        offloader.wrap_modules(iter(tables))
    return offloader.cpu_offload_bytes
