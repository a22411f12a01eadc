"""Every format in the registry: its bits, its memory, and its matmul."""

import pytest
import torch
import triton

from gguf_core.ggml_types import TYPES
from gguf_kernels import FORMATS, Layout, Segment, dequantize, embedding, pack, unpacking
from gguf_kernels.device import card_of
from gguf_kernels.product import tuning
from tests.kernels.blocks import assert_product, assert_same_bits, random_weight
from tests.support import ggml_dequantize
from tools.random_weights import BY_NAME, QUANTIZED, exact, random_rows

every_format = pytest.mark.parametrize("entry", FORMATS.values(), ids=str)


def test_the_kernels_have_every_type_that_a_header_may_name():
    ours = {entry.type: (entry.type, entry.name, entry.block_size, entry.block_bytes) for entry in FORMATS.values()}
    assert ours == TYPES


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_types_that_the_gguf_package_lacks_agree_with_ggml(name):
    raw = random_rows(BY_NAME[name], 16, 512)
    assert_same_bits(exact(raw, BY_NAME[name]), torch.tensor(ggml_dequantize(raw.numpy(), name)).view(16, 512))


@pytest.mark.interpreted
@every_format
def test_dequantizing_is_bit_for_bit(entry, device, monkeypatch):
    # 2,304 rows of 256 draw each entry of the largest codebook 36 times on average.
    if triton.knobs.runtime.interpret:  # whose time goes by the number of programs
        monkeypatch.setattr(unpacking, "PROGRAM_ROWS", 4096)
    raw = random_rows(entry, 2304, 256)
    assert_same_bits(dequantize(pack(raw.to(device), entry.type, (2304, 256)), torch.float32), exact(raw, entry))


@pytest.mark.gpu
@pytest.mark.parametrize("entry", QUANTIZED, ids=str)
def test_scales_of_any_size_dequantize_bit_for_bit(entry):
    """Wholly random bytes include zero, subnormal and infinite scales."""
    shape = (4096, 1024 // entry.block_size * entry.block_bytes)
    raw = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    actual, expected = dequantize(pack(raw.cuda(), entry.type, (4096, 1024))).cpu(), exact(raw, entry)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("entry", QUANTIZED, ids=str)
@pytest.mark.parametrize("width", [256, 5120])
def test_packing_adds_at_most_four_percent(entry, width):
    layout = Layout((Segment(entry.type, 128),), (range(width),), torch.bfloat16)
    assert layout.packed_bytes <= 1.04 * 128 * width // entry.block_size * entry.block_bytes


@every_format
def test_an_embedding_gives_the_rounded_rows(entry, device):
    weight, values = random_weight([(entry.name, 200)], 512, device)
    ids = torch.tensor([[199, 0, 64], [63, 7, 7]], device=device)
    assert_same_bits(embedding(ids, weight, torch.bfloat16), values[0, ids].bfloat16())


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_small_layer_keeps_the_contract(entry, dtype, device):
    weight, values = random_weight([(entry.name, 208)], 2048, device)
    for tokens in (1, 13):
        assert_product(weight, values, tokens, dtype)


@pytest.mark.gpu
@every_format
def test_a_large_layer_keeps_the_contract_in_every_tiling(entry, pretend):
    pretend(multiprocessors=2)  # for which this layer is large
    weight, values = random_weight([(entry.name, 720)], 2048, "cuda")
    for tile in (tuning.MATVEC_TOKENS, *tuning.token_tiles(card_of(weight.data.device), weight.layout)):
        assert_product(weight, values, tile - 3, torch.bfloat16)
    assert_product(weight, values, 3000, torch.bfloat16)
