"""What the builders with experts share: a smaller shape than `SHAPE`, routing biases and GLM's MTP layer."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.building import SHAPE, randomize

SMALL = SHAPE | {"intermediate_size": 256}
EXPERT_WIDTH = 128  # no multiple of 256, like most published ones, so `ffn_down_exps` gets another type


def rope(theta, **parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | parameters}


@torch.no_grad()
def with_routing_biases(model):
    """These are buffers, which `randomize` leaves at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_((torch.rand(buffer.shape, generator=generator) / 4).bfloat16())
    return model


def add_nextn_layer(model, folder):
    """The MTP layer as GLM stores it, for which transformers has no class: one more layer, with its own tables."""
    config, trunk = model.config, model.model
    layer = type(trunk.layers[-1])(config, config.num_hidden_layers - 1)
    layer.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    layer.shared_head = torch.nn.Module()
    layer.enorm, layer.hnorm, layer.shared_head.norm = (type(trunk.norm)(config.hidden_size) for _ in range(3))
    own = with_routing_biases(randomize(layer, f"{folder.name}/mtp")).bfloat16().state_dict()
    tensors = load_file(folder / "model.safetensors")
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    own["shared_head.head.weight"] = tensors["lm_head.weight"]
    for name, weight in one_by_one(own):
        tensors[f"model.layers.{config.num_hidden_layers}.{name}"] = weight.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def one_by_one(tensors):
    """transformers' classes stack their experts, with gate and up in one tensor. Most checkpoints do not."""
    for key, values in tensors.items():
        module, _, projection = key.rpartition(".")
        if not module.endswith(".experts"):
            yield key, values
            continue
        parts = projection.split("_")[:-1]
        for expert, matrix in enumerate(values):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{module}.{expert}.{part}_proj.weight", rows
