"""DeepSeek-V3: low-rank queries, and sigmoid routing with a bias over groups of experts."""

from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import SMALL, with_routing_biases
from tests.support.tiny.deepseek2 import LATENT, deepseek_tokenizer, yarn

_SETTINGS = {
    "q_lora_rank": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
}


def build(folder, **overrides):
    stops = deepseek_tokenizer(folder)
    config = DeepseekV3Config(**SMALL | LATENT | _SETTINGS | yarn(1.0) | overrides, eos_token_id=stops[0])
    save_random(with_routing_biases(DeepseekV3ForCausalLM(config)), folder, stops)
