"""What a GGUF file is timed against: its shapes as int4 in groups of 128 with a bf16 head, or as bf16."""

import itertools
import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.snapshot import build_snapshot

BACKENDS: dict[str, dict[str, str]] = {
    "humming": {"linear_backend": "humming", "moe_backend": "humming"},
    "w4a16": {},  # whichever kernels vLLM picks
    "bf16": {},
}
_GROUP = 128
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _GROUP}
_SMALL_LAYERS = r".*\.(in_proj_(a|b|ba)|mlp\.gate|shared_expert_gate)$"
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head", f"re:{_SMALL_LAYERS}"],
}
_POOL, _SHARD_WEIGHTS = 4_194_301, 32


def write_config(file: Path, backend: str, folder: Path) -> None:
    quantization = {} if backend == "bf16" else {"quantization_config": _W4A16}
    (folder / "config.json").write_text(json.dumps(plan_model(open_model(file)).config | quantization))


def randomize(model: Any) -> None:
    """vLLM's dummy weights have equal int4 codes and a faint embedding, which send all tokens to the same experts."""
    import torch

    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.int32 and name.endswith(("weight", "weight_packed")):
            parameter.data.view(torch.uint8).random_(256)
        elif name.endswith("embed_tokens.weight"):
            parameter.data.normal_()


def write_int4_checkpoint(file: Path, folder: Path) -> None:
    """With random weights and the file's tokenizer, for a model without experts."""
    import torch
    from safetensors.torch import save_file

    model, generator = open_model(file), torch.Generator().manual_seed(0)
    codes = torch.randint(-(2**31), 2**31, (_POOL,), dtype=torch.int32, generator=generator)
    floats = (torch.randn(_POOL, generator=generator) * 0.02).bfloat16()

    def filled(pool: torch.Tensor, *shape: int) -> torch.Tensor:
        return pool[: math.prod(shape)].repeat(-(-math.prod(shape) // _POOL))[: math.prod(shape)].view(shape)

    def tensors(name: str, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
        if len(shape) != 2 or ".layers." not in name or re.match(_SMALL_LAYERS, name.removesuffix(".weight")):
            return {name: filled(floats, *shape) + name.endswith("norm.weight")}
        rows, columns = shape
        return {
            f"{name}_packed": filled(codes, rows, columns // 8),
            f"{name}_scale": filled(floats, rows, columns // _GROUP) / 4,
            f"{name}_shape": torch.tensor(shape),
        }

    for path in build_snapshot(model, folder / "snapshots").iterdir():
        shutil.copy(path, folder)
    shutil.rmtree(folder / "snapshots")
    write_config(file, "humming", folder)
    weights = iter(plan_model(model).weights.items())
    for number, shard in enumerate(iter(lambda: list(itertools.islice(weights, _SHARD_WEIGHTS)), [])):
        held = {key: value for name, weight in shard for key, value in tensors(name, weight.entry.shape).items()}
        save_file(held, folder / f"model-{number}.safetensors")
