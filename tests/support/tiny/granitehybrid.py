"""Granite 4.0-h: a Mamba-2 layer, an attention layer without rope, and experts beside a shared one."""

import json

from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH
from tests.support.tiny.granite import GRANITE, granite_tokenizer
from tests.support.vocabularies import write_json

_SETTINGS = {
    "layer_types": ["linear_attention", "full_attention"],
    "position_embedding_type": "nope",
    "max_position_embeddings": 131072,
    "mamba_n_heads": 8,
    "mamba_d_state": 128,
    "num_local_experts": 4,
    "intermediate_size": EXPERT_WIDTH,
    "shared_intermediate_size": 256,
}
_PUBLISHED_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}  # the converter knows only these


def build(folder, **overrides):
    stops = granite_tokenizer(folder, "dbrx", "ibm-granite-granite-4.0")
    config = GraniteMoeHybridConfig(**GRANITE | _SETTINGS | overrides, eos_token_id=stops[0])
    save_random(GraniteMoeHybridForCausalLM(config), folder, stops)
    saved = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", saved | {"layer_types": [_PUBLISHED_KINDS[kind] for kind in config.layer_types]})
