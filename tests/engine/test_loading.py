"""vLLM's own models, loaded without an engine. A packed layer must compute what its dense twin's layer does.

The Transformers back end is tested in engines only: it changes transformers' classes, which are our references.
"""

import numpy as np
import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory

from gguf_core import decoder
from gguf_core.engine.experts import GGUFExpertsMethod
from gguf_core.engine.fusing import DeferredMethod, FeedForwardMethod
from gguf_core.engine.linear import GGUFEmbeddingMethod, GGUFLinearMethod
from gguf_core.engine.names import canonical
from gguf_core.engine.packed import PackedMethod
from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.plan import plan_model, plan_weights
from tests.engine.running import ON_GPU
from tests.support import FAMILIES, Contents, Tensor, dense_twin, mixed_file, model_file

pytestmark = pytest.mark.skipif(ON_GPU, reason="compares in float32 on the CPU")


def packed_layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(getattr(m, "quant_method", None), PackedMethod)}


def assert_layers_match_the_twins(load, path):
    model, _ = load(path, dtype="float32")
    twin, _ = load(dense_twin(path), dtype="float32")
    assert packed_layers(model)
    assert not packed_layers(twin)
    torch.manual_seed(0)
    for name, layer in packed_layers(model).items():
        method, dense = layer.quant_method, twin.get_submodule(name)
        if isinstance(method, FeedForwardMethod):
            x, block = torch.randn(3, layer.output_size), name.removesuffix(".down_proj")
            torch.testing.assert_close(model.get_submodule(block)(x), twin.get_submodule(block)(x), rtol=0, atol=1e-4)
        elif isinstance(method, GGUFLinearMethod) and not isinstance(method, DeferredMethod):
            x = torch.randn(3, layer.input_size)
            torch.testing.assert_close(layer(x), dense(x), rtol=0, atol=1e-4, msg=name)
        elif isinstance(method, GGUFEmbeddingMethod):
            ids, x = torch.arange(layer.org_vocab_size), torch.randn(3, layer.embedding_dim)
            torch.testing.assert_close(method.embedding(layer, ids), dense.weight[ids], rtol=0, atol=0, msg=name)
            torch.testing.assert_close(method.apply(layer, x), x @ dense.weight.T, rtol=0, atol=1e-4, msg=name)
    planned = plan_model(open_model(path)).weights.values()
    held = {weight.source.name for layer in packed_layers(model).values() for weight in layer.quant_method.weights}
    assert {weight.source.name for weight in planned if weight.is_packable and not weight.source.type.is_float} <= held
    return model


# vLLM's first look at a model class takes ten seconds, and these have no kind of layer that the others lack.
PLAIN = ("deepseek2", "glm4moe", "granite", "mistral3", "olmoe", "qwen2moe", "stablelm")


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n in PLAIN else n for n in FAMILIES])
def test_every_family_loads_and_stays_quantized(load, name):
    model = assert_layers_match_the_twins(load, model_file(name, "Q4_K_M"))
    parameters = {canonical(key): parameter for key, parameter in model.named_parameters()}
    tables = [parameter for key, parameter in parameters.items() if "embed_tokens" in key or "lm_head" in key]
    assert {table.dtype for table in tables} == {torch.uint8}
    assert any("lm_head" in key for key, _ in model.named_parameters()) != model.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("name", "part", "kind"), [("qwen3next", "attn_gate", 8), ("granitehybrid", "ffn_up_shexp", 0)]
)
def test_a_type_for_each_part_of_a_matrix_that_the_checkpoint_has_whole(load, name, part, kind, tmp_path):
    contents = Contents.read(model_file(name, "Q4_K_M"))
    contents.tensors[f"blk.0.{part}.weight"] = Tensor.of(contents.tensors[f"blk.0.{part}.weight"].values(), kind)
    assert_layers_match_the_twins(load, contents.write(tmp_path / "parts.gguf"))


@pytest.mark.parametrize(("name", "activation"), [("qwen35moe", "silu"), ("gemma3", "gelu_tanh")])
def test_down_projections_take_over_their_blocks(load, name, activation):
    model, _ = load(model_file(name, "Q4_K_M"))
    downs = [layer for key, layer in packed_layers(model).items() if key.endswith("down_proj")]
    assert {layer.quant_method.activation for layer in downs} == {activation}


def test_ten_types_within_fused_layers(load):
    model = assert_layers_match_the_twins(load, mixed_file("llama"))
    stacks = [layer.quant_method.weights for layer in packed_layers(model).values()]
    assert len({weight.source.type for weights in stacks if len(weights) > 1 for weight in weights}) >= 10


def test_floats_beside_quantized_parts_and_a_vocabulary_that_needs_padding(load, tmp_path):
    contents = Contents.read(model_file("qwen2", "Q4_K_M"))
    for name, kind in {"blk.0.attn_k.weight": 0, "blk.0.attn_v.weight": 30, "blk.1.ffn_gate.weight": 1}.items():
        contents.tensors[name] = Tensor.of(contents.tensors[name].values(), kind)
    contents.tensors["token_embd.weight"] = Tensor.of(np.random.default_rng(0).normal(size=(1030, 256)), 8)
    assert_layers_match_the_twins(load, contents.write(tmp_path / "odd.gguf"))


@pytest.mark.parametrize(("name", "overrides", "cause"), [
    ("llama", {"intermediate_size": 768}, r"'blk.0.ffn_gate.weight' \+ 'blk.0.ffn_up.weight' has the shape"),
    ("llama", {"attention_bias": False}, "no place for 'blk.0.attn_q.bias'"),
    ("llama", {"mlp_bias": True}, "no tensor fills the parameter 'model.layers.0.mlp.gate_up_proj.bias'"),
    ("llama", {"tie_word_embeddings": True}, "it ties the head"),
    ("qwen2", {"tie_word_embeddings": False}, "no tensor fills the parameter 'lm_head.weight'"),
])  # fmt: skip
def test_an_override_that_does_not_fit_the_file(load, name, overrides, cause):
    with pytest.raises(GGUFError, match=cause):
        load(model_file(name, "Q4_K_M"), hf_overrides=overrides)


def test_dummy_weights_keep_a_tied_head_usable(load):
    model, _ = load(model_file("qwen35", "Q4_K_M"), load_format="dummy")
    assert model.compute_logits(torch.ones(2, 256, dtype=torch.bfloat16)).shape == (2, 1024)


def test_experts_with_biases_and_a_type_each(load, tmp_path):
    random = np.random.default_rng(0)
    tensors = {"ffn_gate_inp.weight": Tensor.of(np.zeros((6, 256)))}
    for part, kind, shape in (("gate", 2, (96, 256)), ("up", 8, (96, 256)), ("down", 7, (256, 96))):
        tensors[f"ffn_{part}_exps.weight"] = Tensor.of(random.normal(0, 0.1, (6, *shape)), kind)
        tensors[f"ffn_{part}_exps.bias"] = Tensor.of(random.normal(size=(6, shape[0])))
    header = open_model(Contents({}, tensors).write(tmp_path / "experts.gguf"))
    _, config = load(model_file("qwen3moe", "Q4_K_M"), dtype="float32")
    config.quant_config.weights = plan_weights(header, decoder.routed_experts(256, 96, 6, bias=True))
    with set_current_vllm_config(config):
        sizes = {"num_experts": 6, "top_k": 2, "hidden_size": 256, "intermediate_size": 96}
        layer = FusedMoEFactory(**sizes, quant_config=config.quant_config, prefix="mlp.experts").routed_experts
    assert isinstance(layer.quant_method, GGUFExpertsMethod)
    assert len(list(layer.quant_method.load(layer))) == len(list(layer.parameters())) == 4

    def project(part, expert, x):
        weight, bias = (torch.tensor(tensors[f"ffn_{part}_exps.{kind}"].values()) for kind in ("weight", "bias"))
        return weight[expert] @ x + bias[expert]

    def expert(index, x):
        return project("down", index, torch.nn.functional.silu(project("gate", index, x)) * project("up", index, x))

    x = torch.tensor(random.normal(size=(2, 256)), dtype=torch.float32)
    ids, weights = torch.tensor([[5, 0], [-1, 3]], dtype=torch.int32), torch.tensor([[0.75, 0.25], [0.5, 0.5]])
    expected = torch.stack([0.75 * expert(5, x[0]) + 0.25 * expert(0, x[0]), 0.5 * expert(3, x[1])])
    torch.testing.assert_close(layer.forward_modular(x, weights, ids), expected, rtol=0, atol=1e-4)
