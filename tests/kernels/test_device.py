"""What the kernels keep on a device."""

import pytest
import torch

from gguf_kernels import device
from tools.random_weights import BY_NAME


@pytest.mark.gpu
def test_tables_and_counters_lie_outside_the_callers_memory_pool():
    """vLLM loads a model inside a pool, whose memory it gives up when it sleeps."""
    card, pool = torch.device("cuda", 0), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        weight = torch.zeros(16, device=card)
        codebook = device.codebook.__wrapped__(BY_NAME["IQ2_XS"], card)
        counters, _ = device._counter_pool.__wrapped__(card)
    segments = [range(found["address"], found["address"] + found["total_size"]) for found in pool.snapshot()]
    inside = [any(tensor.data_ptr() in segment for segment in segments) for tensor in (weight, codebook, counters)]
    assert inside == [True, False, False]
    assert codebook.is_cuda and counters.is_cuda and not counters.any()
