"""The fixtures are what other tests take them for."""

import numpy as np

from gguf_core.header import read_header
from tests.support import Contents, dense_twin, ggml_dequantize, mixed_file, model_file


def test_a_rewritten_file_holds_the_same(tmp_path):
    original = Contents.read(model_file("llama", "Q4_K_M"))
    copy = Contents.read(original.write(tmp_path / "copy.gguf"))
    assert copy.metadata == original.metadata
    assert list(copy.tensors) == list(original.tensors)
    for name, tensor in original.tensors.items():
        assert (copy.tensors[name].type, copy.tensors[name].shape) == (tensor.type, tensor.shape)
        assert np.array_equal(copy.tensors[name].data, tensor.data)


def test_the_mixed_file_has_ten_types_within_fused_layers():
    types = {name: tensor.type.name for name, tensor in read_header(mixed_file()).tensors.items()}
    layers = [
        [types[f"blk.{index}.{part}.weight"] for part in parts]
        for index in range(2)
        for parts in (("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up"))
    ]
    assert len({kind for layer in layers for kind in layer}) == sum(map(len, layers)) == 10


def test_a_dense_twin_holds_what_llama_cpp_dequantizes():
    header, quantized = read_header(mixed_file()), Contents.read(mixed_file())
    twin = Contents.read(dense_twin(mixed_file()))
    assert {tensor.type for tensor in twin.tensors.values()} == {0}
    for name, info in header.tensors.items():
        if not info.type.is_float:
            expected = ggml_dequantize(quantized.tensors[name].data, info.type.name)
            assert np.array_equal(twin.tensors[name].values().ravel(), expected)
