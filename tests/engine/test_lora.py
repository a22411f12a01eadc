"""LoRA adapters from PEFT and from llama.cpp. The reference is the dense twin with the adapter merged into it."""

import re

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from gguf_core.engine.lora import write_as_peft
from gguf_core.errors import GGUFError
from tests.engine.references import assert_matches, twin_checkpoint
from tests.engine.running import TWO_CORES, best_dtype, on_cpu, probe_steps, serve
from tests.support import Contents, Tensor, model_file
from tests.support.adapters import ATTENTION, LINEAR, changes, gguf_adapter, merged, peft_adapter, read_peft, write_peft

slow = pytest.mark.slow
WITH_EMBEDDING = (*LINEAR, "embed_tokens")
WITH_TABLES = (*WITH_EMBEDDING, "lm_head")
HYBRID = (*LINEAR, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")  # the converter cannot reorder `out_proj`


def renamed(adapter, folder, old, new):
    return write_peft(folder, {name.replace(old, new): values for name, values in read_peft(adapter).items()})


@slow
@pytest.mark.parametrize(("family", "targets", "arguments"), [
    pytest.param("llama", WITH_EMBEDDING, {"lora_target_modules": WITH_EMBEDDING, "enforce_eager": True}, id="llama"),
    pytest.param("qwen35", HYBRID, {"lora_target_modules": HYBRID}, id="qwen35"),
    pytest.param("qwen35moe", HYBRID, {}, id="qwen35moe"),
    pytest.param("llama", LINEAR, {}, id="compiled", marks=pytest.mark.gpu),
    pytest.param("llama", LINEAR, {"lora_target_modules": LINEAR, "tensor_parallel_size": 2},
                 id="tensor parallel", marks=on_cpu),
])  # fmt: skip
def test_both_formats_equal_the_twin_with_the_adapter(family, targets, arguments, tmp_path):
    path, dtype, peft = model_file(family, "Q4_K_M"), best_dtype(family), peft_adapter(family, targets)
    beside_tower = renamed(peft, tmp_path / "renamed", "model.model.", "model.model.language_model.")
    adapters = {"peft": peft, "gguf": gguf_adapter(family, targets), "trained beside a tower": beside_tower}
    steps = {name: ["adapted", number, adapter] for number, (name, adapter) in enumerate(adapters.items(), 1)}
    env = TWO_CORES if "tensor_parallel_size" in arguments else {}
    findings = probe_steps(path, tmp_path, steps | {"base": ["base"]}, env, dtype=dtype, enable_lora=True, **arguments)
    twin = twin_checkpoint(path, tmp_path / "twin")
    adapted = merged(twin, peft, tmp_path / "merged")
    for name in adapters:
        assert_matches(findings[name], adapted, dtype)
    assert_matches(findings["base"], twin, dtype)
    with pytest.raises(AssertionError):
        assert_matches(findings["base"], adapted, dtype)
    assert findings["compiled_late"] == []


@slow
@on_cpu
def test_with_the_head_adapted_each_request_of_a_batch_is_scored_with_its_own_adapter(tmp_path):
    """vLLM 0.32 by itself ends the engine at such prompts, and lends the adapter to the requests that have none."""
    path, peft = model_file("llama", "Q4_K_M"), peft_adapter("llama", WITH_TABLES)
    steps = {"adapted": ["adapted", 1, gguf_adapter("llama", WITH_TABLES)], "plain": ["beside", 2, peft]}
    findings = probe_steps(path, tmp_path, steps, dtype="float32", enable_lora=True)
    twin = twin_checkpoint(path, tmp_path / "twin")
    assert_matches(findings["adapted"], merged(twin, peft, tmp_path / "merged"), "float32")
    assert_matches(findings["plain"], twin, "float32")


@slow
def test_the_server_lists_a_gguf_adapter_as_a_model(tmp_path):
    modules = f"pirate={gguf_adapter('llama')}"
    arguments = {"dtype": best_dtype("llama"), "enable_lora": True, "lora_modules": modules, "enforce_eager": True}
    with serve(model_file("llama", "Q4_K_M"), tmp_path, **arguments) as server:
        assert [model.id for model in server.client.models.list()] == [server.model, "pirate"]
        settings = {"prompt": "Ahoy there", "temperature": 0, "max_tokens": 12}
        plain, adapted = (server.client.completions.create(model=name, **settings) for name in (server.model, "pirate"))
    assert plain.choices[0].text != adapted.choices[0].text


@pytest.fixture
def converted(configure, tmp_path):
    """What a GGUF adapter adds to each weight of this family."""

    def converted(family, adapter):
        source = configure(model_file(family, "Q4_K_M")).model_config.hf_config.quantization_config
        write_as_peft(str(adapter), source, tmp_path)
        return changes(tmp_path)

    return converted


@pytest.mark.parametrize(("family", "targets", "kind"), [
    ("llama", WITH_TABLES, "f32"),
    pytest.param("qwen35", HYBRID, "f32", marks=slow),
    pytest.param("gemma3", LINEAR, "bf16", marks=slow),
    pytest.param("llama", LINEAR, "q8_0", marks=slow),
], ids=["llama", "qwen35", "bf16", "q8_0"])  # fmt: skip
def test_the_converters_changes_are_undone(converted, family, targets, kind):
    actual, expected = converted(family, gguf_adapter(family, targets, kind)), changes(peft_adapter(family, targets))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 if kind == "q8_0" else 1e-6)


def test_each_module_is_scaled_by_its_own_rank(converted, tmp_path):
    contents = Contents.read(gguf_adapter("llama", WITH_TABLES))
    a, b = (contents.tensors[f"blk.1.ffn_up.weight.lora_{factor}"].values() for factor in "ab")
    contents.tensors |= {
        "blk.1.ffn_up.weight.lora_a": Tensor.of(a[:2]),
        "blk.1.ffn_up.weight.lora_b": Tensor.of(b[:, :2]),
    }
    expected = changes(peft_adapter("llama", WITH_TABLES))
    expected["model.layers.1.mlp.up_proj"] = torch.tensor(b[:, :2] @ a[:2]) * 12 / 2
    torch.testing.assert_close(converted("llama", contents.write(tmp_path / "ranks.gguf")), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("metadata", "tensors", "cause"), [
    ({"general.architecture": "qwen3"}, {}, "adapts the architecture 'qwen3', but the model is 'llama'"),
    ({"general.type": "model"}, {}, "not a LoRA adapter"),
    ({"adapter.type": "control_vector"}, {}, "type is 'control_vector'"),
    ({"adapter.lora.alpha": "12"}, {}, "adapter.lora.alpha is '12'"),
    ({"adapter.alora.invocation_tokens": [5, 6]}, {}, "activated LoRA"),
    ({}, {"blk.0.attn_norm.weight": (256,)}, "'blk.0.attn_norm.weight' is unknown"),
    ({}, {"blk.2.attn_q.weight.lora_b": (256, 8)}, "'blk.2.attn_q.weight.lora_b' is unknown"),
    ({}, {"blk.0.attn_q.weight.lora_a": (8, 128)}, r"'blk.0.attn_q.weight.lora_a' has the shape \(8, 128\)"),
    ({}, {"blk.0.ffn_up_exps.weight.lora_a": (6, 8, 256)}, "adapts routed experts"),
])  # fmt: skip
def test_a_gguf_adapter_that_does_not_fit(converted, metadata, tensors, cause, tmp_path):
    contents = Contents.read(gguf_adapter("llama", WITH_TABLES))
    contents.metadata |= metadata
    contents.tensors |= {name: Tensor.of(torch.ones(shape)) for name, shape in tensors.items()}
    with pytest.raises(GGUFError, match=cause):
        converted("llama", contents.write(tmp_path / "odd.gguf"))


@on_cpu
def test_a_peft_adapter_is_applied_whole_or_refused(load, tmp_path):
    model, config = load(model_file("qwen3moe", "Q4_K_M"), dtype="float32", enable_lora=True)
    worker = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
    with set_current_vllm_config(config):
        worker.create_lora_manager(model, config)
    peft = peft_adapter("qwen3moe", ATTENTION)
    for old, new, cause in [
        ("layers.1.", "layers.2.", "but the model has no such layer"),
        ("1.self_attn.q_proj", "1.mlp.experts.0.up_proj", "quantized experts cannot be adapted"),
        ("1.self_attn.q_proj", "1.self_attn.v_proj", "but the model has the shape (256, 256)"),
        ("model.layers.1.self_attn.q_proj", "lm_head", "'lm_head', for which this engine has no LoRA"),
    ]:
        tensors = {name.replace(old, new): values for name, values in read_peft(peft).items() if old in name}
        with pytest.raises(GGUFError, match=re.escape(cause)):
            worker.add_adapter(LoRARequest("odd", 1, str(write_peft(tmp_path / new, tensors))))

    applied = model.model.layers[1].self_attn.qkv_proj.lora_b_stacked
    assert not any(factor.any() for factor in applied)
    beside_tower = renamed(peft, tmp_path / "renamed", "model.model.", "model.model.language_model.")
    worker.add_adapter(LoRARequest("fitting", 1, str(beside_tower)))
    assert all(factor.any() for factor in applied)
