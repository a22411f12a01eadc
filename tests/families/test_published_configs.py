"""A tiny checkpoint lacks whatever its GGUF lacks, so configs are also held against published ones."""

import pytest
from transformers import AutoConfig

from gguf_core.families import all_families, config_of
from gguf_core.files import open_model
from gguf_core.memory import cache_bytes
from tests.families.configs import config_with
from tests.support import smollm2, smollm2_checkpoint

# Qwen3.8-27B's text_config, as quoted in public repositories. Its gate type, "swish", is the default SiLU.
QWEN_27B = {
    "attn_output_gate": True,
    "head_dim": 256,
    "hidden_act": "silu",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "model_type": "qwen3_5_text",
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 24,
    "num_hidden_layers": 64,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
METADATA_27B = {
    "block_count": 65,
    "context_length": 262144,
    "embedding_length": 5120,
    "feed_forward_length": 17408,
    "attention.head_count": 24,
    "attention.head_count_kv": 4,
    "attention.recurrent_layers": [True, True, True, False] * 16 + [False],
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
}
# The text_config of Qwen3.5-35B-A3B and Qwen3.6-35B-A3B, likewise. They have no intermediate_size or norm_topk_prob.
QWEN_35B = {key: value for key, value in QWEN_27B.items() if key != "intermediate_size"} | {
    "hidden_size": 2048,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "linear_num_value_heads": 32,
    "model_type": "qwen3_5_moe_text",
    "moe_intermediate_size": 512,
    "num_attention_heads": 16,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 512,
}
METADATA_35B = {
    "block_count": 41,
    "context_length": 262144,
    "embedding_length": 2048,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.recurrent_layers": [True, True, True, False] * 10 + [False],
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}


def test_smollm2():
    ours = AutoConfig.for_model(**config_of(open_model(smollm2()))).to_dict()
    published = AutoConfig.from_pretrained(smollm2_checkpoint()).to_dict()
    differing = {key for key in ours if ours[key] != published[key]}
    assert differing <= {"_name_or_path", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id"}


@pytest.mark.parametrize(("name", "sizes", "published", "state_mib"), [
    ("qwen35", METADATA_27B, QWEN_27B, 146),
    ("qwen35moe", METADATA_35B, QWEN_35B, 61),
], ids=["27B", "35B-A3B"])  # fmt: skip
def test_qwen35(name, sizes, published, state_mib):
    config = config_with(name, sizes)
    assert {key: config[key] for key in published} == published
    assert config.keys() - published.keys() == {"architectures", "dtype", "vocab_size", "tie_word_embeddings"}
    assert all_families()[name].state_bytes(config) >> 20 == state_mib


def config_from(name, keys, keep=(), without=()):
    """Under a published file's metadata alone. `keep` are keys in which the tiny model is as published."""
    return config_with(name, keys, keep, without)


def assert_same_network(ours, published):
    ours, published = AutoConfig.for_model(**ours).to_dict(), published.to_dict()
    differing = {key: (ours.get(key), value) for key, value in published.items() if ours.get(key) != value}
    assert differing.keys() <= {"architectures", "dtype", "vocab_size", "tie_word_embeddings"}, differing


def sizes(layers, context, hidden, width, heads, kv_heads, theta, epsilon):
    keys = "block_count context_length embedding_length feed_forward_length attention.head_count"
    keys += " attention.head_count_kv rope.freq_base attention.layer_norm_rms_epsilon"
    return dict(zip(keys.split(), (layers, context, hidden, width, heads, kv_heads, theta, epsilon), strict=True))


def yarn(factor, length):
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, "rope.scaling.original_context_length": length}


# Below, the metadata is that of published files, as llama.cpp prints it in public logs. The first files lack keys
# that the converter writes now. The configs are transformers' defaults, which follow a published model of the family.
def test_gpt_oss_20b():
    keys = sizes(24, 131072, 2880, 2880, 64, 8, 150000.0, 1e-5) | yarn(32.0, 4096)
    keys |= {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    ours = config_from("gptoss", keys | {"attention.key_length": 64, "attention.sliding_window": 128})
    assert_same_network(ours, AutoConfig.for_model("gpt_oss", num_hidden_layers=24, num_local_experts=32))


def test_ministral_3():
    keys = sizes(34, 262144, 4096, 14336, 32, 8, 1e6, 1e-5) | yarn(16.0, 16384)
    keys |= {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
    ours = config_from("mistral3", keys, keep=("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"))
    published = AutoConfig.for_model("ministral3")
    del published.rope_parameters["type"], published.rope_parameters["max_position_embeddings"]  # repetitions
    assert_same_network(ours, published)


def test_deepseek_v3_gets_the_groups_of_experts_that_its_first_files_lack():
    keys = sizes(61, 163840, 7168, 18432, 128, 128, 1e4, 1e-6) | yarn(40.0, 4096)
    keys |= {"attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512, "rope.dimension_count": 64}
    keys |= {"attention.key_length": 192, "attention.value_length": 128, "rope.scaling.yarn_log_multiplier": 0.1}
    keys |= {"expert_count": 256, "expert_used_count": 8, "expert_shared_count": 1, "expert_feed_forward_length": 2048}
    keys |= {"leading_dense_block_count": 3, "expert_weights_scale": 2.5, "expert_weights_norm": True}
    ours = config_from("deepseek3", keys | {"expert_gating_func": 2})
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
    settings = {"rope_parameters": rope | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 163840}
    assert_same_network(ours, AutoConfig.for_model("deepseek_v3", **settings, num_nextn_predict_layers=0))
    assert cache_bytes(ours, 1) == 61 * 576 * 2


def test_glm_45_air():
    keys = sizes(47, 131072, 4096, 10944, 96, 8, 1e6, 1e-5) | {"attention.key_length": 128, "rope.dimension_count": 64}
    keys |= {"expert_count": 128, "expert_used_count": 8, "expert_shared_count": 1, "expert_feed_forward_length": 1408}
    keys |= {"leading_dense_block_count": 1, "expert_weights_scale": 1.0, "expert_weights_norm": True}
    ours = config_from("glm4moe", keys | {"nextn_predict_layers": 1})
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    of_the_tiny_tensors = {"attention_bias": True, "use_qk_norm": True}
    settings = {"head_dim": 128, "rope_parameters": rope, "num_nextn_predict_layers": 1}
    assert_same_network(ours, AutoConfig.for_model("glm4_moe", **settings, **of_the_tiny_tensors))


# Here the configs are the published ones, as quoted in public repositories.
def test_phi_4():
    keys = sizes(40, 16384, 5120, 17920, 40, 10, 250000.0, 1e-5) | {"rope.scaling.original_context_length": 16384}
    keys |= {"rope.dimension_count": 128, "attention.sliding_window": 0}
    ours = config_from("phi3", keys, without=("rope_factors_long.weight", "rope_factors_short.weight"))
    published = {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 17920, "rms_norm_eps": 1e-5}
    published |= {"num_attention_heads": 40, "num_key_value_heads": 10, "rope_theta": 250000, "sliding_window": None}
    published |= {"max_position_embeddings": 16384, "original_max_position_embeddings": 16384, "pad_token_id": None}
    assert_same_network(ours, AutoConfig.for_model("phi3", **published))


def test_granite_31_2b():
    keys = sizes(40, 131072, 2048, 8192, 32, 8, 5e6, 1e-5) | {"rope.dimension_count": 64, "attention.scale": 0.015625}
    keys |= {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 8.0}
    published = {"num_hidden_layers": 40, "hidden_size": 2048, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    published |= {"num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 5e6, "logits_scaling": 8.0}
    published |= {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
    published |= {"max_position_embeddings": 131072}
    assert_same_network(config_from("granite", keys), AutoConfig.for_model("granite", **published))


def test_granite_4_h_small():
    """Only the sizes: no quotation had its multipliers."""
    kv_heads = [8 * (layer % 10 == 5) for layer in range(40)]
    keys = sizes(40, 2**20, 4096, 768, 32, kv_heads, 1e4, 1e-5) | {"expert_count": 72, "expert_used_count": 10}
    keys |= {"expert_shared_feed_forward_length": 1536, "rope.scaling.finetuned": False, "ssm.group_count": 1}
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 8192, "ssm.state_size": 128, "ssm.time_step_rank": 128}
    ours = config_from("granitehybrid", keys)
    published = {"num_hidden_layers": 40, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    published |= {"num_local_experts": 72, "num_experts_per_tok": 10, "intermediate_size": 768}
    published |= {"shared_intermediate_size": 1536, "mamba_d_state": 128, "mamba_d_conv": 4, "mamba_expand": 2}
    assert {key: ours[key] for key in published} == published
    assert ours["layer_types"].count("full_attention") == 4
    # llama.cpp holds 147.5 MiB of state for a sequence, in float32.
    assert 2 * all_families()["granitehybrid"].state_bytes(ours) / 2**20 == pytest.approx(147.5, abs=0.1)


# These have the converter's keys for the sizes in transformers' defaults, less those that the first files lack.
def test_qwen15_moe():
    keys = sizes(24, 32768, 2048, 5632, 16, 16, 1e4, 1e-6) | {"expert_count": 60, "expert_used_count": 4}
    assert_same_network(config_from("qwen2moe", keys), AutoConfig.for_model("qwen2_moe"))


def test_olmoe():
    keys = sizes(16, 4096, 2048, 2048, 16, 16, 1e4, 1e-5) | {"expert_count": 64, "expert_used_count": 8}
    assert_same_network(config_from("olmoe", keys), AutoConfig.for_model("olmoe"))


def test_stablelm_3b():
    keys = {"block_count": 32, "context_length": 4096, "embedding_length": 2560, "feed_forward_length": 6912}
    keys |= {"attention.head_count": 32, "rope.dimension_count": 20, "attention.layer_norm_epsilon": 1e-5}
    ours = config_from("stablelm", keys | {"use_parallel_residual": True}, without=["blk.0.attn_q.bias"])
    assert_same_network(ours, AutoConfig.for_model("stablelm"))


def test_mixtral_8x7b():
    keys = sizes(32, 131072, 4096, 14336, 32, 8, 1e6, 1e-5) | {"expert_count": 8, "expert_used_count": 2}
    assert_same_network(config_from("mixtral", keys), AutoConfig.for_model("mixtral", head_dim=128))


def test_qwen3_next():
    keys = sizes(48, 32768, 2048, 5632, 16, 2, 1e4, 1e-6) | {"expert_count": 512, "expert_used_count": 10}
    keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
    keys |= {"ssm.group_count": 16, "ssm.time_step_rank": 32, "ssm.inner_size": 4096}
    keep = ("ssm.conv_kernel", "ssm.state_size", "attention.key_length", "rope.dimension_count")
    assert_same_network(config_from("qwen3next", keys, keep), AutoConfig.for_model("qwen3_next"))


def test_glm_47_flash_routes_by_sigmoid_though_its_first_files_do_not_say_so():
    keys = sizes(47, 202752, 2048, 10240, 20, 1, 1e4, 1e-5) | {"attention.q_lora_rank": 768}
    keys |= {"attention.key_length_mla": 256, "attention.value_length_mla": 256, "expert_weights_scale": 1.8}
    keys |= {"expert_count": 64, "expert_used_count": 4, "expert_feed_forward_length": 1536}
    keep = (
        "attention.kv_lora_rank rope.dimension_count expert_shared_count expert_weights_norm leading_dense_block_count"
    )
    ours = config_from("glm4moelite", keys, keep.split())
    assert_same_network(ours, AutoConfig.for_model("glm4_moe_lite"))
    assert ours["scoring_func"] == "sigmoid"


@pytest.mark.parametrize(("experts", "step", "has_norms"), [(16, 1, True), (128, 2, False)], ids=["Scout", "Maverick"])
def test_llama_4(experts, step, has_norms):
    keys = sizes(48, 131072, 5120, 16384, 40, 8, 5e5, 1e-5) | {"expert_feed_forward_length": 8192}
    keys |= {"expert_count": experts, "expert_used_count": 1, "interleave_moe_layer_step": step}
    ours = config_from("llama4", keys, keep=["attention.key_length"])
    settings = {"num_local_experts": experts, "interleave_moe_layer_step": step, "use_qk_norm": has_norms}
    of_the_tiny_model = {"head_dim": 64, "rope_parameters": ours["rope_parameters"]}
    assert_same_network(ours, AutoConfig.for_model("llama4_text", **settings, **of_the_tiny_model))
