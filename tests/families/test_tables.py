"""Every family gives back the checkpoint that llama.cpp's converter was given."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from gguf_core.engine.names import canonical
from gguf_core.engine.reading import checkpoint_tensors, dense_values
from gguf_core.errors import GGUFError
from gguf_core.families import all_families, find_family
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.snapshot import build_snapshot
from tests.support import FAMILIES, Contents, Tensor, checkpoint, dense_twin, model_file
from tests.support.old_layouts import with_old_latent_layout, with_separate_experts
from tests.support.seeing import TEXT_HALVES
from tests.support.tiny._small import one_by_one
from tests.support.tiny.deepseek2 import LITE
from tools import architectures

# What a config says about its origin, its tokens or training. Stop tokens have a test of their own.
NOT_ABOUT_THE_NETWORK = {
    *("_name_or_path", "transformers_version", "architectures", "quantization_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    "n_ctx",  # GPT-2's older name for n_positions
}
# What we state, and these checkpoints leave to their model's code.
IMPLIED = {"deepseek2": {"num_nextn_predict_layers": 0}, "glm4moelite": {"scoring_func": "sigmoid"}}
NO_CHANGES = {}


def plan(path):
    return plan_model(open_model(path))


def tensors(path):
    weights = plan(path).weights.values()
    return {canonical(name): values.float() for weight in weights for name, values in checkpoint_tensors(weight)}


def assert_same_tensors(path, original):
    torch.testing.assert_close(tensors(path), tensors(original), rtol=0, atol=0)


def test_every_family_has_a_tiny_model():
    tested = {open_model(model_file(name)).metadata["general.architecture"] for name in FAMILIES}
    assert tested | set(TEXT_HALVES) == set(all_families())


def test_the_manual_has_the_table_that_the_registries_give():
    page = architectures.PAGE.read_text()
    assert all(f"\n| `{name}` | " in page for name in all_families())
    assert architectures.updated(page) == page, "Run python -m tools.architectures"


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_gives_back_every_tensor_of_its_checkpoint(name, overrides=NO_CHANGES):
    stored, path = load_file(checkpoint(name, **overrides) / "model.safetensors"), model_file(name, **overrides)
    if name.startswith("gemma4"):  # vLLM takes its experts one by one too
        stored = dict(one_by_one(stored))
    draft_layer = ("mtp.", f"model.layers.{plan(path).config['num_hidden_layers']}.")
    expected = {canonical(key): values.float() for key, values in stored.items() if not key.startswith(draft_layer)}
    # Only the converter's float32 arithmetic, such as adding one to a norm, is not exactly undone.
    torch.testing.assert_close(tensors(path), expected, rtol=0, atol=3e-7)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_tiny_model_would_show_any_one_transform_missing(name):
    for weight in plan(model_file(name)).weights.values():
        for transform in ("rows", "columns", "values"):
            if getattr(weight.entry, transform) is not None:
                broken = dataclasses.replace(weight, entry=dataclasses.replace(weight.entry, **{transform: None}))
                assert not torch.equal(dense_values(broken), dense_values(weight)), (weight.entry.gguf, transform)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_config_is_the_checkpoints(name, tmp_path, overrides=NO_CHANGES):
    def settings(folder):
        loaded = AutoConfig.from_pretrained(folder).get_text_config()
        config = loaded.to_dict()
        config.setdefault("head_dim", loaded.hidden_size // loaded.num_attention_heads)
        config.setdefault("num_key_value_heads", loaded.num_attention_heads)
        config["rope_parameters"] = {k: v for k, v in config.get("rope_parameters", {}).items() if "mrope" not in k}
        return {key: value for key, value in config.items() if key not in NOT_ABOUT_THE_NETWORK}

    expected = IMPLIED.get(name, {}) | settings(checkpoint(name, **overrides))
    assert settings(build_snapshot(open_model(model_file(name, **overrides)), tmp_path)) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_quantized_file_reads_as_its_dense_twin(name):
    assert_same_tensors(model_file(name, "Q4_K_M"), dense_twin(model_file(name, "Q4_K_M")))


@pytest.mark.parametrize(("name", "flag", "tensor"), [
    ("llama", "--fuse-qkv", "blk.0.attn_qkv.bias"),
    ("qwen35moe", "--fuse-gate-up-exps", "blk.0.ffn_gate_up_exps.weight"),
    pytest.param("qwen35", "--fuse-qkv", "blk.3.attn_qkv.weight", marks=pytest.mark.slow),
])  # fmt: skip
def test_tensors_that_the_converter_fused(name, flag, tensor):
    fused = model_file(name, "F32", flag)
    assert tensor in open_model(fused).tensors
    assert_same_tensors(fused, model_file(name))


def test_tensors_in_another_order(tmp_path):
    contents = Contents.read(model_file("llama", "Q4_K_M"))
    contents.tensors = dict(reversed(contents.tensors.items()))
    assert_same_tensors(contents.write(tmp_path / "reversed.gguf"), model_file("llama", "Q4_K_M"))


def test_the_merged_layout_of_the_gated_delta_net(tmp_path):
    original = model_file("qwen35", "Q8_0")
    contents = Contents.read(original)
    for layer in range(3):
        for merged, parts in {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}.items():
            stack = (contents.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts.split())
            contents.tensors[f"blk.{layer}.{merged}.weight"] = Tensor.stack_rows(*stack)
    assert_same_tensors(contents.write(tmp_path / "merged.gguf"), original)


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    original = model_file("mixtral", "Q4_K_M")
    contents = with_separate_experts(original)
    assert_same_tensors(contents.write(tmp_path / "old.gguf"), original)
    contents.tensors["blk.1.ffn_up.2.weight"] = Tensor.of(contents.tensors["blk.1.ffn_up.2.weight"].values())
    with pytest.raises(GGUFError, match=r"'blk\.1\.ffn_up\.2\.weight' differ in type"):
        plan(contents.write(tmp_path / "mixed.gguf"))


@pytest.mark.parametrize("keep_halves", [False, True])
def test_deepseek_with_its_keys_and_values_in_one_tensor(keep_halves, tmp_path):
    original = model_file("deepseek3")
    old = with_old_latent_layout(original, keep_halves).write(tmp_path / "old.gguf")
    assert_same_tensors(old, original)
    assert plan(old).config == plan(original).config


def test_qwen3next_with_the_checkpoints_own_input_projection(tmp_path):
    contents = Contents.read(model_file("qwen3next"))
    del contents.tensors["blk.0.attn_qkv.weight"], contents.tensors["blk.0.attn_gate.weight"]
    stored = load_file(checkpoint("qwen3next") / "model.safetensors")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    contents.tensors["blk.0.ssm_in.weight"] = Tensor.of(stored.float())
    assert_same_tensors(contents.write(tmp_path / "old.gguf"), model_file("qwen3next"))


def test_stablelm_is_parallel_by_its_tensors_whatever_its_key_says(tmp_path):
    contents = Contents.read(model_file("stablelm"))
    contents.metadata["stablelm.use_parallel_residual"] = True  # as written for StableLM 3B
    assert plan(contents.write(tmp_path / "old.gguf")).config == plan(model_file("stablelm")).config


@pytest.mark.slow
@pytest.mark.parametrize(("name", "overrides"), [
    ("deepseek2", LITE),
    ("granitehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2}),  # 4.0-h-micro's style
    ("gpt2", {"n_inner": 512, "tie_word_embeddings": False}),
    ("phi3", {"rope_parameters": None, "max_position_embeddings": 64, "sliding_window": None}),  # Phi-4's style
], ids=["deepseek2", "granitehybrid", "gpt2", "phi3"])  # fmt: skip
def test_another_model_of_the_family(name, overrides, tmp_path):
    test_the_file_gives_back_every_tensor_of_its_checkpoint(name, overrides)
    test_the_config_is_the_checkpoints(name, tmp_path, overrides)


@pytest.mark.slow
def test_granite_4_without_mamba_layers_is_served_as_granite():
    settings = {"layer_types": ["full_attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
    config = plan(model_file("granitehybrid", **settings, position_embedding_type="rope")).config
    assert (config["model_type"], config["intermediate_size"], config["num_key_value_heads"]) == ("granite", 256, 2)


def test_a_file_that_declares_an_mtp_layer_and_lacks_it(tmp_path):
    contents = Contents.read(model_file("qwen35"))
    assert "blk.4.nextn.eh_proj.weight" in contents.tensors
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith("blk.4.")}
    assert_same_tensors(contents.write(tmp_path / "declared.gguf"), model_file("qwen35"))


def test_layer_kinds_come_from_the_list_if_there_is_one_and_else_from_the_interval(tmp_path):
    contents = Contents.read(model_file("qwen35", "Q4_K_M"))
    expected = ["linear_attention"] * 3 + ["full_attention"]
    contents.metadata["qwen35.attention.recurrent_layers"] = [True, True, True, False, False]
    contents.metadata["qwen35.full_attention_interval"] = 2
    assert plan(contents.write(tmp_path / "list.gguf")).config["layer_types"] == expected
    del contents.metadata["qwen35.attention.recurrent_layers"], contents.metadata["qwen35.full_attention_interval"]
    assert plan(contents.write(tmp_path / "interval.gguf")).config["layer_types"] == expected


@pytest.mark.parametrize(("name", "flags"), [
    ("llama", "--tool-call-parser llama3_json --enable-auto-tool-choice"),
    ("qwen2", "--tool-call-parser hermes --enable-auto-tool-choice"),
    ("qwen3", "--reasoning-parser qwen3 --tool-call-parser hermes --enable-auto-tool-choice"),
    ("qwen3next", "--tool-call-parser qwen3_coder --enable-auto-tool-choice"),
    ("mistral3", "--tool-call-parser mistral --enable-auto-tool-choice"),
    ("gptoss", "--tool-call-parser openai --enable-auto-tool-choice"),
    ("deepseek3", "--reasoning-parser deepseek_v3 --tool-call-parser deepseek_v31 --enable-auto-tool-choice"),
    ("glm4moe", "--reasoning-parser glm45 --tool-call-parser glm45 --enable-auto-tool-choice"),
    ("glm4moelite", "--reasoning-parser glm45 --tool-call-parser glm47 --enable-auto-tool-choice"),
    ("granitehybrid", "--tool-call-parser granite4 --enable-auto-tool-choice"),
    ("qwen35", "--reasoning-parser qwen3 --tool-call-parser qwen3_coder --enable-auto-tool-choice"),
])  # fmt: skip
def test_parser_flags_follow_the_published_template(name, flags):
    family = find_family(open_model(model_file(name)))
    assert family.parser_flags((checkpoint(name) / "chat_template.jinja").read_text()) == flags
    assert family.parser_flags("{{ messages }}") == ""
