"""Build vLLM's layers for any tensor-parallel rank in one process. Such layers cannot exchange their results."""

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
def numbered(rank: int, ranks: int) -> Iterator[None]:
    """Layers take their rank and the number of ranks from the group when they are built."""
    group = distributed.get_tp_group()
    group.rank_in_group, group.world_size = rank, ranks
    try:
        yield
    finally:
        group.rank_in_group, group.world_size = 0, 1
