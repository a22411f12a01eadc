"""A tiny checkpoint lacks whatever its GGUF lacks, so configs are also held against published ones."""

import dataclasses

import pytest
from transformers import AutoConfig

from gguf_core.families import find_family
from gguf_core.files import open_model
from gguf_core.hyperparameters import Hyperparameters
from tests.support import model_file, smollm2, smollm2_checkpoint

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


def config_of(header):
    return find_family(header).config(Hyperparameters(header))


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
    tiny = open_model(model_file(name))
    metadata = {**tiny.metadata, **{f"{name}.{key}": value for key, value in sizes.items()}}
    config = config_of(dataclasses.replace(tiny, metadata=metadata))
    assert {key: config[key] for key in published} == published
    assert config.keys() - published.keys() == {"architectures", "dtype", "vocab_size", "tie_word_embeddings"}
    assert find_family(tiny).state_bytes(config) >> 20 == state_mib
