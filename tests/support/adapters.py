"""LoRA adapters for the tiny models: a folder as PEFT saves it, and the file that llama.cpp converts it to."""

import json
import shutil
import sys
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import checkpoint, model_file
from tools import llama_cpp
from tools.cache import cached, run

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LINEAR = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
RANK, ALPHA = 8, 12
_PREFIX = "base_model.model."


def peft_adapter(family, targets=LINEAR):
    """Seeded factors for every module with one of these last names, but for routed experts and the MTP layer."""

    def build(folder):
        tensors = {}
        for name, weight in load_file(checkpoint(family) / "model.safetensors").items():
            module = name.removesuffix(".weight")
            if module.rpartition(".")[2] in targets and ".experts." not in name and not name.startswith("mtp."):
                tensors |= _factors(module, *weight.shape)
        write_peft(folder, tensors)

    return cached(f"{_folder(family, targets)}/peft", build)


def gguf_adapter(family, targets=LINEAR, kind="f32"):
    def convert(file):
        script, flags = llama_cpp.source() / "convert_lora_to_gguf.py", ("--outtype", kind, "--outfile", file)
        run(sys.executable, script, "--base", checkpoint(family), *flags, peft_adapter(family, targets))

    return cached(f"{_folder(family, targets)}/adapter-{kind}.gguf", convert)


def read_peft(folder):
    return load_file(folder / "adapter_model.safetensors")


def write_peft(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def changes(adapter):
    """What a PEFT folder adds to each module's weight."""
    tensors, found = read_peft(adapter), {}
    config = json.loads((adapter / "adapter_config.json").read_text())
    for name, a in tensors.items():
        module, _, factor = name.removeprefix(_PREFIX).partition(".lora_")
        if "A" in factor:
            change = tensors[name.removesuffix(factor) + factor.replace("A", "B")].float() @ a.float()
            found[module] = (change.T if "embedding" in factor else change) * config["lora_alpha"] / config["r"]
    return found


def merged(base, adapter, folder):
    """A copy of the checkpoint `base`, with the adapter added to its weights."""
    tensors = load_file(shutil.copytree(base, folder) / "model.safetensors")
    tensors |= {f"{module}.weight": tensors[f"{module}.weight"] + change for module, change in changes(adapter).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def _factors(module, rows, columns):
    """Exact in bf16, and about a third as large as the weight."""
    generator = torch.Generator().manual_seed(zlib.crc32(module.encode()))
    names = ("lora_A.weight", "lora_B.weight")
    if module.endswith("embed_tokens"):
        rows, columns, names = columns, rows, ("lora_embedding_A", "lora_embedding_B")
    a = torch.randn(RANK, columns, generator=generator) / columns**0.5
    b = torch.randn(rows, RANK, generator=generator) * 0.08
    return {f"{_PREFIX}{module}.{name}": x.bfloat16().float() for name, x in zip(names, (a, b), strict=True)}


def _folder(family, targets):
    """Beside the model's files, whose folder is named by the checkpoint's bytes."""
    recipe = zlib.crc32(repr(targets).encode() + Path(__file__).read_bytes())
    return model_file(family, "Q4_K_M").parent / f"adapter-{recipe:08x}"
