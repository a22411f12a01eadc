"""DeepSeek-V2: softmax routing over groups, two shared experts, and YaRN from a length of 64.

`LITE` makes it V2-Lite, which llama-quantize takes only with that model's 27 layers.
"""

from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, rope
from tests.support.vocabularies import byte_level

# The published sizes of a head, which are the only ones that vLLM's kernels have.
LATENT = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_WIDTH}
_ROUTING = {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
LITE = {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1}


def deepseek_tokenizer(folder):
    """Returns the ids that end a turn."""
    named = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
    control, plain = [*named.values(), "<｜User｜>", "<｜Assistant｜>"], ["<think>", "</think>"]
    ids = byte_level(folder, "deepseek-v3", control, plain, template="deepseek-ai-DeepSeek-V3.1", **named)
    return [ids[named["eos_token"]]]


def yarn(scale):
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 64}
    return rope(1e4, rope_type="yarn", factor=64.0, mscale=scale, mscale_all_dim=scale, **ramp)


def build(folder, **overrides):
    stops = deepseek_tokenizer(folder)
    settings = SMALL | LATENT | _EXPERTS | _ROUTING | yarn(0.707) | {"q_lora_rank": 256, "first_k_dense_replace": 1}
    save_random(DeepseekV2ForCausalLM(DeepseekV2Config(**settings | overrides, eos_token_id=stops[0])), folder, stops)
