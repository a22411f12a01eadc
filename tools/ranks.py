"""Build vLLM's layers for any rank in one process. Such layers cannot exchange their results."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform


@contextlib.contextmanager
def one_process(config: Any) -> Iterator[None]:
    """vLLM's groups for a config of one rank."""
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, current_platform.dist_backend)
        distributed.initialize_model_parallel()
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextlib.contextmanager
def numbered(rank: int, ranks: int, replicas: int = 1) -> Iterator[None]:
    """Layers take their rank from the groups when they are built. The ranks form `replicas` data-parallel engines."""
    tensor, data = distributed.get_tp_group(), distributed.get_dp_group()
    tensor.world_size, data.world_size = ranks // replicas, replicas
    data.rank_in_group, tensor.rank_in_group = divmod(rank, tensor.world_size)
    try:
        yield
    finally:
        for group in (tensor, data):
            group.rank_in_group, group.world_size = 0, 1
