"""A tiny checkpoint lacks whatever its GGUF lacks, so configs are also held against published ones."""

import dataclasses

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


def config_of(header):
    return find_family(header).config(Hyperparameters(header))


def test_smollm2():
    ours = AutoConfig.for_model(**config_of(open_model(smollm2()))).to_dict()
    published = AutoConfig.from_pretrained(smollm2_checkpoint()).to_dict()
    differing = {key for key in ours if ours[key] != published[key]}
    assert differing <= {"_name_or_path", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id"}


def test_qwen_27b():
    tiny = open_model(model_file("qwen35"))
    metadata = {**tiny.metadata, **{f"qwen35.{key}": value for key, value in METADATA_27B.items()}}
    config = config_of(dataclasses.replace(tiny, metadata=metadata))
    assert {key: config[key] for key in QWEN_27B} == QWEN_27B
    assert find_family(tiny).state_bytes(config) >> 20 == 146
