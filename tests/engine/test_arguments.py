"""What vLLM's config becomes when its arguments name a GGUF file."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, Qwen3_5Config

from gguf_core.errors import GGUFError
from tests.support import Contents, checkpoint, model_file

STATE_BYTES = 3 * (6 * 128 * 128 * 4 + 1280 * 3 * 2)  # of one sequence of the tiny qwen35


@pytest.fixture
def path():
    return model_file("qwen35", "Q4_K_M")


def test_the_defaults_of_a_lone_file(configure, path, log):
    config = configure(path)
    assert config.model_config.served_model_name == str(path)
    assert (config.model_config.quantization, config.load_config.load_format) == ("gguf", "gguf")
    assert (config.model_config.dtype, config.cache_config.mamba_ssm_cache_dtype) == (torch.bfloat16, "float32")
    assert f"Using the chat template of {path}" in log.text


def test_the_format_may_be_named_by_flags(configure, path):
    named = configure(path, quantization="gguf", load_format="gguf")
    assert named.model_config.model == configure(path).model_config.model


@pytest.mark.parametrize("flag", [{"quantization": "awq"}, {"load_format": "safetensors"}], ids=str)
def test_flags_of_another_format_are_refused(configure, path, flag):
    with pytest.raises(GGUFError, match="does not fit a GGUF file"):
        configure(path, **flag)


def test_a_checkpoint_is_left_alone(configure, log):
    config = configure(checkpoint("qwen35"), max_model_len=None)
    assert (config.model_config.model, config.model_config.quantization) == (str(checkpoint("qwen35")), None)
    assert (config.load_config.load_format, config.model_config.original_max_model_len) == ("auto", None)
    assert not [record for record in log.records if "gguf_core" in record.name]


def test_our_variable_is_known_to_vllm(configure, path, monkeypatch):
    monkeypatch.setenv("VLLM_GGUF_MMQ_MAX_TOKENS", "48")
    configure(path, fail_on_environ_validation=True)
    monkeypatch.setenv("VLLM_GGUF_MMQ_MAX_TOKEN", "48")
    with pytest.raises(ValueError, match="VLLM_GGUF_MMQ_MAX_TOKEN"):
        configure(path, fail_on_environ_validation=True)


def test_files_beside_the_model_are_mentioned_and_not_read(configure, path, tmp_path, log):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    assert configure(shutil.copy(path, tmp_path)).model_config.architectures == ["Qwen3_5ForCausalLM"]
    assert f"--hf-config-path {tmp_path}" in log.text


def test_limits_that_the_user_left_open_are_fitted(configure, path, log):
    config = configure(path, max_model_len=None, max_num_seqs=None, kv_cache_memory_bytes=20 * STATE_BYTES)
    assert (config.model_config.original_max_model_len, config.scheduler_config.max_num_seqs) == (-1, 20)
    assert "Fitting the context length" in log.text
    assert "at most 20 sequences" in log.text


def test_limits_that_the_user_set_stay(configure, path):
    config = configure(path, max_model_len=333, max_num_seqs=99, kv_cache_memory_bytes=20 * STATE_BYTES)
    assert (config.model_config.max_model_len, config.scheduler_config.max_num_seqs) == (333, 99)


def test_ample_memory_leaves_vllms_number_of_sequences(configure, path):
    ample = {"max_num_seqs": None, "kv_cache_memory_bytes": 2000 * STATE_BYTES}
    ours, stock = configure(path, **ample), configure(checkpoint("qwen35"), **ample)
    assert ours.scheduler_config.max_num_seqs == stock.scheduler_config.max_num_seqs


def test_overrides_that_name_text_config(configure, path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    overrides = {"text_config": {"rope_parameters": yarn | {"mrope_section": [11, 11, 10]}}, "rms_norm_eps": 0.5}
    model = configure(path, hf_overrides=overrides | {"quantization_config": {"quant_method": "awq"}}).model_config
    assert model.hf_text_config.rope_parameters == yarn | {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
    assert (model.hf_text_config.rms_norm_eps, model.quantization) == (0.5, "gguf")


def test_the_official_config_of_a_model_with_a_tower(load, path, tmp_path):
    text = AutoConfig.from_pretrained(checkpoint("qwen35"), max_position_embeddings=9000).to_dict()
    Qwen3_5Config(text_config=text, architectures=["Qwen3_5ForConditionalGeneration"]).save_pretrained(tmp_path)
    model, config = load(path, hf_config_path=str(tmp_path))
    assert type(model).__name__ == "Qwen3_5ForCausalLM"
    assert config.model_config.hf_config.max_position_embeddings == 9000
    assert not config.model_config.uses_mrope


def test_a_config_path_without_a_config(configure, path, tmp_path):
    with pytest.raises(GGUFError, match=r"no config\.json"):
        configure(path, hf_config_path=str(tmp_path))


def test_the_users_tokenizer_replaces_one_that_we_refuse(configure, path, tmp_path, log):
    contents = Contents.read(path)
    contents.metadata["tokenizer.ggml.pre"] = "unheard-of"
    odd = contents.write(tmp_path / "odd.gguf")
    with pytest.raises(GGUFError, match="--tokenizer"):
        configure(odd)
    model = configure(odd, tokenizer=str(checkpoint("qwen35"))).model_config
    assert model.tokenizer == str(checkpoint("qwen35"))
    assert len(model.try_get_generation_config()["eos_token_id"]) == 2
    assert f"Using the chat template of {checkpoint('qwen35')}" in log.text
    assert configure(odd, tokenizer=str(path)).model_config.tokenizer == configure(path).model_config.model


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "arguments", "largest"),
    [
        ("qwen3", {}, 2048),
        ("deepseek2", {}, 16),
        ("qwen3", {"compilation_config": {"max_prefill_cudagraph_capture_tokens": 128}}, 128),
        ("qwen3", {"max_cudagraph_capture_size": 64}, 64),
        ("qwen3", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, 16),
        ("qwen3", {"kv_cache_memory_bytes": 1 << 40}, 16),
    ],
)
def test_prompts_get_cuda_graphs_unless_graphs_are_chosen_or_memory_is_short(configure, family, arguments, largest):
    graphs = configure(model_file(family, "Q4_K_M"), max_num_batched_tokens=4096, **arguments).compilation_config
    if not hasattr(graphs, "max_prefill_cudagraph_capture_tokens"):
        pytest.skip("this vLLM has no graphs for prompts alone")
    assert graphs.max_cudagraph_capture_size == largest
