"""Segments, column runs and interleaves: the shapes that fused layers and ranks give a weight."""

import pytest
import torch

from gguf_kernels import FORMATS, Interleave, Layout, PackedWeight, Segment, allocate, dequantize, embedding, pack
from gguf_kernels import weight as weight_module
from tests.kernels.blocks import assert_product, assert_same_bits, random_weight
from tools.random_weights import BY_NAME, exact, random_rows

CUTS = {
    "second half of three blocks": (768, (range(384, 768),)),
    "a fifth of the way in": (1024, (range(160, 320),)),
    "strided runs": (1024, (range(64, 128), range(320, 384), range(608, 704))),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", ["Q4_K", pytest.param("IQ2_XS", marks=pytest.mark.interpreted), "Q2_0", "NVFP4"])
def test_columns_may_be_cut_inside_a_block(name, cut, device):
    width, columns = CUTS[cut]
    weight, values = random_weight([(name, 40)], width, device, columns=columns)
    assert_same_bits(dequantize(weight), values[0])
    for tokens in (3, 6):
        assert_product(weight, values, tokens, torch.float16)


@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [
        pytest.param("Q8_0", 6, 96, marks=pytest.mark.interpreted),
        pytest.param("F16", 6, 50, marks=pytest.mark.interpreted),
        ("Q5_0", 577, 576),
        ("MXFP4", 1, 32),
        ("TQ1_0", 65, 256),
    ],
)
def test_rows_and_columns_need_not_fill_a_tile(name, rows, width, device):
    weight, values = random_weight([(name, rows)], width, device)
    assert_same_bits(dequantize(weight), values[0])
    for tokens in (2, 7, 130):
        assert_product(weight, values, tokens, torch.float16, bias=True)


def test_a_fused_layer_mixes_types(device):
    segments = [("Q4_K", 100), ("Q4_K", 28), ("Q6_K", 48), ("IQ4_XS", 80), ("Q8_0", 16), ("Q4_K", 64), ("BF16", 16)]
    weight, values = random_weight(segments, 1024, device)
    assert_same_bits(dequantize(weight), values[0])
    ids = torch.arange(352, device=device)
    assert_same_bits(embedding(ids, weight, torch.float32), values[0])
    for tokens in (2, 60, 2000):
        assert_product(weight, values, tokens, torch.bfloat16, bias=True)


@pytest.mark.interpreted
def test_held_heads_meet_the_interleaved_heads_of_the_input(device):
    weight, held = random_weight([("Q4_0", 24)], 384, device, interleave=Interleave(groups=2, width=64))
    values = torch.empty_like(held)
    for head, source in enumerate([0, 3, 1, 4, 2, 5]):
        values[..., 64 * source : 64 * source + 64] = held[..., 64 * head : 64 * head + 64]
    assert_same_bits(dequantize(weight), values[0])
    for tokens in (4, 5, 100):
        assert_product(weight, values, tokens, torch.float16)


@pytest.mark.interpreted
def test_rows_may_be_written_in_any_order_in_chunks_and_again(device, monkeypatch):
    monkeypatch.setattr(weight_module, "CHUNK_WEIGHTS", 1)
    entry, layout = BY_NAME["MXFP4"], Layout((Segment(39, 150),), (range(64),), torch.float32)
    weight, raw = PackedWeight(allocate(layout, device), layout), random_rows(entry, 150, 64)
    weight.write(random_rows(entry, 150, 64, seed=5))
    for first, stop in ((131, 150), (0, 3), (3, 131)):
        weight.write(raw[first:stop], row=first)
    assert_same_bits(dequantize(weight), exact(raw, entry))


@pytest.mark.interpreted
def test_nvfp4_applies_the_scale_of_each_tensor_and_expert(device):
    entry, layout = BY_NAME["NVFP4"], Layout((Segment(40, 5), Segment(40, 5)), (range(64),), torch.float32, experts=2)
    weight, raw = PackedWeight(allocate(layout, device), layout), random_rows(entry, 2, 10, 64)
    weight.write(raw[:, :5], scale=[0.3, 7.0])
    weight.write(raw[:, 5:], row=5, scale=0.011)
    scales = torch.tensor([[0.3, 0.011], [7.0, 0.011]]).repeat_interleave(5, 1)[..., None]
    torch.testing.assert_close(dequantize(weight).cpu(), exact(raw, entry) * scales, rtol=3e-7, atol=0)


@pytest.mark.interpreted
def test_an_id_outside_the_embedding_gives_zeros(device):
    weight, values = random_weight([("Q4_0", 10)], 32, device)
    rows = embedding(torch.tensor([-1, 9, 10], dtype=torch.int32, device=device), weight, torch.float32)
    assert torch.equal(rows, values[0, 9] * torch.tensor([[0], [1], [0]], device=device))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda raw: pack(raw, 99, (4, 256)), ValueError, "Unknown ggml type 99"),
        (lambda raw: pack(raw, 12, (4, 512)), ValueError, "has 1152 bytes, got 576"),
        (lambda raw: pack(raw, 12, (8, 128)), ValueError, "multiple of 256"),
        (lambda raw: pack(raw.float(), 12, (4, 256)), TypeError, "uint8"),
        (lambda raw: pack(raw, 12, (4, 256)).write(raw, row=1), ValueError, "Rows 1 to 5"),
        (lambda raw: pack(raw, 12, (4, 256)).write(raw[:, :100]), ValueError, "100 bytes are no Q4_K row"),
        (lambda raw: pack(raw, 12, (4, 256)).write(raw, scale=2.0), ValueError, "takes no scale"),
        (lambda raw: Layout((Segment(12, 4),), (range(16, 48),), torch.float32), ValueError, "multiples of 32"),
    ],
)
def test_bytes_that_do_not_fit_are_refused(make, error, words):
    with pytest.raises(error, match=words):
        make(random_rows(FORMATS[12], 4, 256))
