"""GLM-4.7-Flash, which the converter files under `deepseek2`, with its MTP layer."""

from transformers import Glm4MoeLiteConfig, Glm4MoeLiteForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import SMALL, add_nextn_layer, rope, with_routing_biases
from tests.support.tiny.deepseek2 import LATENT
from tests.support.tiny.glm4moe import EXPERTS, glm_tokenizer


def build(folder, **overrides):
    stops = glm_tokenizer(folder, "GLM-4.7-Flash")
    settings = SMALL | rope(1e6) | EXPERTS | LATENT | {"q_lora_rank": 256, "topk_method": "noaux_tc"}
    config = Glm4MoeLiteConfig(**settings | overrides, eos_token_id=stops)
    model = with_routing_biases(Glm4MoeLiteForCausalLM(config))
    save_random(model, folder, stops)
    add_nextn_layer(model, folder)
