"""The modules that this rank does not hold."""

import torch
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

from gguf_core.engine.names import canonical


def absent_prefixes(model: torch.nn.Module) -> tuple[str, ...]:
    """How the canonical names of weights begin that are on another pipeline rank, or switched off."""
    return tuple(
        f"{canonical(name)}."
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PPMissingLayer | StageMissingLayer)
    )
