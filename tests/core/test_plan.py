"""A file that its family's table does not explain is refused, with its name and the cause."""

import numpy as np
import pytest

from gguf_core.errors import GGUFError
from gguf_core.families import all_families
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from tests.support import Contents, Tensor, model_file


def refusal_of(folder, name, metadata=(), tensors=()):
    """Plan a copy with these changes, in which None removes an entry."""
    contents = Contents.read(model_file(name, "Q4_K_M"))
    contents.metadata = {k: v for k, v in (contents.metadata | dict(metadata)).items() if v is not None}
    contents.tensors = {k: v for k, v in (contents.tensors | dict(tensors)).items() if v is not None}
    path = contents.write(folder / "model.gguf")
    with pytest.raises(GGUFError) as error:
        plan_model(open_model(path))
    assert str(error.value).startswith(f"{path}: ")
    return str(error.value)


def test_an_unknown_architecture_lists_the_supported_ones(tmp_path):
    message = refusal_of(tmp_path, "llama", {"general.architecture": "rwkv7"})
    assert "'rwkv7' is not supported" in message
    assert all(architecture in message for architecture in all_families())


@pytest.mark.parametrize(("name", "tensor"), [
    ("llama", "blk.0.attn_rotation.weight"),
    ("llama", "blk.2.attn_norm.weight"),
    ("qwen3", "blk.1.attn_q.bias"),
    ("qwen3", "blk.0.attn_q.scale"),
    ("qwen35", "blk.5.attn_norm.weight"),
])  # fmt: skip
def test_an_unknown_tensor(name, tensor, tmp_path):
    assert f"{tensor!r} is unknown" in refusal_of(tmp_path, name, tensors={tensor: Tensor.of(np.ones(256))})


@pytest.mark.parametrize(("name", "tensor"), [
    ("llama", "token_embd.weight"),
    ("llama", "blk.1.attn_k.bias"),
    ("qwen3moe", "blk.1.ffn_up_exps.weight"),
    ("qwen35", "blk.2.ssm_a"),
    ("deepseek3", "blk.1.attn_v_b.weight"),
    ("phi3", "rope_factors_short.weight"),
])  # fmt: skip
def test_a_missing_tensor(name, tensor, tmp_path):
    assert f"{tensor!r} is missing" in refusal_of(tmp_path, name, tensors={tensor: None})


@pytest.mark.parametrize(("name", "key", "value", "cause"), [
    ("llama", "attention.head_count_kv", 4, "'blk.0.attn_k.weight' has the shape (128, 256)"),
    ("llama", "attention.head_count", 0, "head_count is 0"),
    ("llama", "embedding_length", "256", "not a whole number"),
    ("llama", "block_count", 2**31, "more than 2048"),
    ("llama", "context_length", None, "context_length is missing"),
    ("llama", "rope.freq_base", float("nan"), "not a finite number"),
    ("llama", "rope.dimension_count", 32, "is not the head size"),
    ("llama", "expert_count", 8, "expert_used_count is missing"),
    ("qwen3", "rope.scaling.type", "dynamic", "'dynamic', which is not supported"),
    ("qwen3moe", "expert_used_count", 7, "more than the 6 experts"),
    ("qwen35", "nextn_predict_layers", 5, "leaves none of the 5 blocks"),
    ("qwen35", "rope.dimension_count", 512, "more than the head size"),
    ("qwen35", "ssm.group_count", 4, "not a multiple of the 4 key heads"),
    ("qwen35", "attention.recurrent_layers", [True, False], "not a list of 5 flags"),
    ("deepseek2", "expert_gating_func", 4, "neither softmax nor sigmoid"),
    ("deepseek2", "expert_group_count", 3, "does not fit the experts"),
    ("deepseek2", "attention.temperature_scale", 0.1, "Mistral Large 3"),
    ("granitehybrid", "attention.head_count_kv", [0, 0], "not the same in all attention layers"),
    ("granitehybrid", "ssm.time_step_rank", 7, "no multiple"),
])  # fmt: skip
def test_metadata_that_does_not_fit(name, key, value, cause, tmp_path):
    assert cause in refusal_of(tmp_path, name, {f"{name}.{key}": value})


def test_rope_frequencies_that_no_parameters_reproduce(tmp_path):
    divisors = Tensor.of(np.linspace(1, 8, 32))
    assert "not Llama 3's rope scaling" in refusal_of(tmp_path, "llama", tensors={"rope_freqs.weight": divisors})
