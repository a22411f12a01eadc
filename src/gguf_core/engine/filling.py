"""Fill the packed layers, and show the progress."""

from collections.abc import Sequence

import torch
from tqdm import tqdm
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from gguf_core.engine.packed import PackedMethod

# Whole lines, because vLLM's prefix hides a line that is rewritten in place.
_BAR_FORMAT = "{desc}: {percentage:3.0f}% | {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n"


def fill_layers(layers: Sequence[tuple[torch.nn.Module, PackedMethod]]) -> list[torch.nn.Parameter]:
    """Returns the parameters that were filled."""
    sizes = [sum(weight.source.nbytes for weight in method.weights) for _, method in layers]
    filled: list[torch.nn.Parameter] = []
    with _progress_bar(sum(sizes)) as bar:
        for size, (layer, method) in zip(sizes, layers, strict=True):
            filled += method.load(layer)
            bar.update(size)
    return filled


def _progress_bar(total: int) -> tqdm:
    config = get_current_vllm_config_or_none()
    shown = total and enable_tqdm(config is None or config.load_config.use_tqdm_on_load)
    style = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "mininterval": 1, "bar_format": _BAR_FORMAT}
    return tqdm(total=total, desc="Loading GGUF weights", disable=not shown, **style)
