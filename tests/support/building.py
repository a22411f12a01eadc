"""What the builders in `tiny/` share."""

import zlib

import torch
from transformers import GenerationConfig

# Every row is a whole number of 256-value blocks, so that llama-quantize substitutes no type.
SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def save_random(model, folder, stops, embedding_scale=0.2, **sampling):
    """Give `model` seeded weights and save it. `stops` are the ids that end a turn."""
    randomize(model, folder.name, embedding_scale)
    model.generation_config = GenerationConfig(eos_token_id=stops, **sampling)
    model.bfloat16().save_pretrained(folder)


@torch.no_grad()
def randomize(model, seed, embedding_scale=0.2):
    """No norm is neutral and no bias is zero. Values are exact in BF16, so F32 and BF16 files hold the same."""
    for prefix, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            name = f"{prefix}.{leaf}"
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
            noise = torch.rand(parameter.shape, generator=generator) * 2 - 1
            centre, spread = _distribution(name, module, parameter, embedding_scale)
            parameter.copy_((centre + spread * noise).bfloat16())
    return model


def _distribution(name, module, parameter, embedding_scale):
    if name.endswith(("A_log", "dt_bias")):
        return -1.25, 1.5  # a decay slow enough for the recurrent state to matter
    if name.endswith("bias"):
        return 0, 0.3
    if parameter.ndim == 1:  # a norm or a scale, which transformers starts at its neutral value: 0 or 1
        return parameter.mean().round().item(), 0.5
    if isinstance(module, torch.nn.Embedding) or name.endswith("lm_head.weight"):
        return 0, embedding_scale
    inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
    is_router = name.endswith(("mlp.gate.weight", "router.weight", "router.proj.weight"))
    return 0, (3 / inputs) ** 0.5 * (2 if is_router else 1)
