"""Qwen3.5, with a tied head and an MTP layer. Two key heads serve six value heads, so that the converter's reordering
is not its own inverse."""

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from tests.support.building import SHAPE, randomize, save_random
from tests.support.vocabularies import qwen


def build(folder, **overrides):
    stops, settings = prepare(folder)
    settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "tie_word_embeddings": True}
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**settings | overrides))
    save_random(model, folder, stops)
    add_draft_layer(model, folder)


def prepare(folder):
    """Write the tokenizer. Returns the ids that end a turn, and the settings that all Qwen3.5 models share."""
    ids, stops = qwen(folder, "qwen35", "Qwen3.5-4B")
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return stops, SHAPE | {
        "num_hidden_layers": 4,
        "mtp_num_hidden_layers": 1,
        "head_dim": 256,
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "eos_token_id": ids["<|endoftext|>"],
    }


class DraftLayer(torch.nn.Module):
    """The checkpoint's `mtp.*` weights, for which transformers has no class."""

    def __init__(self, model):
        super().__init__()
        config, trunk = model.config, model.model
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, type(trunk.norm)(config.hidden_size, config.rms_norm_eps))
        self.layers = torch.nn.ModuleList([type(trunk.layers[0])(config, config.layer_types.index("full_attention"))])


def add_draft_layer(model, folder):
    if not model.config.mtp_num_hidden_layers:
        return
    tensors = load_file(folder / "model.safetensors")
    for name, weight in randomize(DraftLayer(model), f"{folder.name}/mtp").bfloat16().state_dict().items():
        module, is_stacked, projections = name.partition(".experts.")
        if not is_stacked:
            tensors[f"mtp.{name}"] = weight
            continue
        kinds = projections.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(weight):
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                tensors[f"mtp.{module}.experts.{expert}.{kind}_proj.weight"] = part.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
