"""Files that only earlier releases of the converter wrote, made by rearranging what the pinned one writes."""

import json
import shutil

import numpy as np
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file

from tests.support.contents import Contents, Tensor
from tests.support.models import checkpoint, model_file


def with_separate_experts(path):
    contents = Contents.read(path)
    for name in [name for name in contents.tensors if "_exps." in name]:
        stack = contents.tensors.pop(name)
        for index, data in enumerate(stack.data):
            contents.tensors[name.replace("_exps", f".{index}")] = Tensor(stack.type, stack.shape[1:], data)
    return contents


def with_old_latent_layout(path, keep_halves=False):
    """`attn_kv_b` whole, and the keys of that time. ik_llama.cpp's files also hold its halves, as matrices."""
    contents, keys = Contents.read(path), "deepseek2.attention"
    metadata, tensors = contents.metadata, contents.tensors
    for size in ("key_length", "value_length"):
        metadata[f"{keys}.{size}"] = metadata.pop(f"{keys}.{size}_mla")
    metadata[f"{keys}.head_count_kv"] = metadata[f"{keys}.head_count"]
    for name in [name for name in tensors if "attn_k_b" in name]:
        halves = {half: tensors.pop(half).values() for half in (name, name.replace("k_b", "v_b"))}
        transposed_keys, values = halves.values()
        whole = np.concatenate([transposed_keys.swapaxes(1, 2), values], axis=1)
        for new_name, matrices in {name.replace("k_b", "kv_b"): whole, **(halves if keep_halves else {})}.items():
            tensors[new_name] = Tensor.of(matrices.reshape(-1, matrices.shape[-1]))
    return contents


def in_q8_0(contents):
    def quantized(name, tensor):
        is_matrix = len(tensor.shape) > 1 and "gate_inp" not in name
        return Tensor.of(tensor.values(), GGMLQuantizationType.Q8_0) if is_matrix else tensor

    return Contents(contents.metadata, {name: quantized(name, tensor) for name, tensor in contents.tensors.items()})


def with_head_norms(folder):
    """A file and a checkpoint like StableLM 2 12B's, whose norms for each head the pinned converter fails to stack."""
    settings = {"use_parallel_residual": True}
    contents = Contents.read(model_file("stablelm", **settings))
    original = shutil.copytree(checkpoint("stablelm", **settings), folder / "original")
    config, stored = json.loads((original / "config.json").read_text()), load_file(original / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for layer in range(config["num_hidden_layers"]):
        for kind, heads in {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}.items():
            norms = (torch.rand(heads, 64, generator=generator) + 0.5).bfloat16()
            contents.tensors[f"blk.{layer}.attn_{kind}_norm.weight"] = Tensor.of(norms.float())
            for head, norm in enumerate(norms):
                stored[f"model.layers.{layer}.self_attn.{kind}_layernorm.norms.{head}.weight"] = norm.clone()
    save_file(stored, original / "model.safetensors", {"format": "pt"})
    (original / "config.json").write_text(json.dumps(config | {"qk_layernorm": True}))
    return contents.write(folder / "model.gguf"), original
