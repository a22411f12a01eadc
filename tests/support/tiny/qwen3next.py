"""Qwen3-Next with an MTP layer. Two key heads serve four value heads."""

from safetensors.torch import load_file, save_file
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

from tests.support.building import randomize, save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, one_by_one, rope
from tests.support.tiny.qwen35 import DraftLayer
from tests.support.vocabularies import qwen

_SETTINGS = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": EXPERT_WIDTH,
    "num_nextn_predict_layers": 1,
}


def build(folder, **overrides):
    _, stops = qwen(folder, "qwen2", "Qwen3-Coder")
    settings = SMALL | rope(1e7, partial_rotary_factor=0.25) | _SETTINGS
    model = Qwen3NextForCausalLM(Qwen3NextConfig(**settings | overrides, eos_token_id=stops[0]))
    save_random(model, folder, stops)
    draft = randomize(DraftLayer(model), f"{folder.name}/mtp").bfloat16().state_dict(prefix="mtp.")
    tensors = load_file(folder / "model.safetensors") | {name: weight.clone() for name, weight in one_by_one(draft)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
