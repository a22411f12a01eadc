"""GLM-4.5: a dense first layer, then experts with a routing bias, and an MTP layer with its own embedding and head."""

from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, add_nextn_layer, rope, with_routing_biases
from tests.support.vocabularies import byte_level

_STOPS = ("<|endoftext|>", "<|user|>", "<|observation|>")
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}


def glm_tokenizer(folder, template):
    """Returns the ids that end a turn."""
    control = [*_STOPS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
    plain = [f"<{slash}{word}>" for word in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
    ids = byte_level(folder, "glm4", control, plain, template=template, eos_token=_STOPS[0], pad_token=_STOPS[0])
    return [ids[token] for token in _STOPS]


def build(folder, **overrides):
    stops = glm_tokenizer(folder, "GLM-4.6")
    settings = SMALL | rope(1e6) | EXPERTS | {"head_dim": 128, "attention_bias": True, "use_qk_norm": True}
    model = with_routing_biases(Glm4MoeForCausalLM(Glm4MoeConfig(**settings | overrides, eos_token_id=stops)))
    save_random(model, folder, stops)
    add_nextn_layer(model, folder)
