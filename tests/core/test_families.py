"""Every family gives back the checkpoint that llama.cpp's converter was given."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from gguf_core.engine.names import canonical
from gguf_core.engine.reading import checkpoint_tensors, dense_values
from gguf_core.families import all_families
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.snapshot import build_snapshot
from tests.support import FAMILIES, Contents, Tensor, checkpoint, dense_twin, model_file
from tests.support.tiny._small import one_by_one

# What a config says about its origin, its tokens or training. Stop tokens have a test of their own.
NOT_ABOUT_THE_NETWORK = {
    *("_name_or_path", "transformers_version", "architectures", "quantization_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    "n_ctx",  # GPT-2's older name for n_positions
}
# What we state, and these checkpoints leave to their model's code.
IMPLIED = {"deepseek2": {"num_nextn_predict_layers": 0}, "glm4moelite": {"scoring_func": "sigmoid"}}


def plan(path):
    return plan_model(open_model(path))


def tensors(path):
    weights = plan(path).weights.values()
    return {canonical(name): values.float() for weight in weights for name, values in checkpoint_tensors(weight)}


def assert_same_tensors(path, original):
    torch.testing.assert_close(tensors(path), tensors(original), rtol=0, atol=0)


def test_every_family_has_a_tiny_model():
    tested = {open_model(model_file(name)).metadata["general.architecture"] for name in FAMILIES}
    assert tested == set(all_families())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_gives_back_every_tensor_of_its_checkpoint(name):
    stored = load_file(checkpoint(name) / "model.safetensors")
    if name.startswith("gemma4"):  # vLLM takes its experts one by one too
        stored = dict(one_by_one(stored))
    draft_layer = ("mtp.", f"model.layers.{plan(model_file(name)).config['num_hidden_layers']}.")
    expected = {canonical(key): values.float() for key, values in stored.items() if not key.startswith(draft_layer)}
    # Only the converter's float32 arithmetic, such as adding one to a norm, is not exactly undone.
    torch.testing.assert_close(tensors(model_file(name)), expected, rtol=0, atol=3e-7)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_tiny_model_would_show_any_one_transform_missing(name):
    for weight in plan(model_file(name)).weights.values():
        for transform in ("rows", "columns", "values"):
            if getattr(weight.entry, transform) is not None:
                broken = dataclasses.replace(weight, entry=dataclasses.replace(weight.entry, **{transform: None}))
                assert not torch.equal(dense_values(broken), dense_values(weight)), (weight.entry.gguf, transform)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_config_is_the_checkpoints(name, tmp_path):
    def settings(folder):
        loaded = AutoConfig.from_pretrained(folder).get_text_config()
        config = loaded.to_dict()
        config.setdefault("head_dim", loaded.hidden_size // loaded.num_attention_heads)
        config.setdefault("num_key_value_heads", loaded.num_attention_heads)
        config["rope_parameters"] = {k: v for k, v in config.get("rope_parameters", {}).items() if "mrope" not in k}
        return {key: value for key, value in config.items() if key not in NOT_ABOUT_THE_NETWORK}

    expected = IMPLIED.get(name, {}) | settings(checkpoint(name))
    assert settings(build_snapshot(open_model(model_file(name)), tmp_path)) == expected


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
    ("qwen35", "--reasoning-parser qwen3 --tool-call-parser qwen3_coder --enable-auto-tool-choice"),
])  # fmt: skip
def test_parser_flags_follow_the_published_template(name, flags):
    family = all_families()[name]
    assert family.parser_flags((checkpoint(name) / "chat_template.jinja").read_text()) == flags
    assert family.parser_flags("{{ messages }}") == ""
