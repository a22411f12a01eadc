"""Packed weights with their exact values, and the numerical contract."""

import torch

from gguf_kernels import Layout, PackedWeight, Segment, allocate, matmul
from tools.random_weights import BY_NAME, exact, random_rows

RMS_LIMITS = {torch.bfloat16: 0.006, torch.float16: 0.001, torch.float32: 1e-5}


def random_weight(segments, width, device, dtype=torch.float32, columns=None, interleave=None, experts=1):
    """A packed weight of (format name, rows) segments, and its exact values: [experts, rows, held columns]."""
    columns = columns or (range(width),)
    layout = Layout(
        tuple(Segment(BY_NAME[name].type, rows) for name, rows in segments), columns, dtype, interleave, experts
    )
    weight, parts, row = PackedWeight(allocate(layout, device), layout), [], 0
    for name, rows in segments:
        raw = random_rows(BY_NAME[name], experts, rows, width, seed=row + width)
        weight.write(raw, row)
        parts.append(exact(raw, BY_NAME[name])[..., [column for run in columns for column in run]])
        row += rows
    return weight, torch.cat(parts, 1).to(device)


def activations(*shape, dtype, device, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert torch.equal(actual.cpu().contiguous().view(torch.uint8), expected.cpu().contiguous().view(torch.uint8))


def assert_contract(actual, expected):
    """`expected` is float64 on the exact weights."""
    assert actual.shape == expected.shape
    error, size = actual.double() - expected, expected.square().mean().sqrt()
    assert error.square().mean().sqrt() <= RMS_LIMITS[actual.dtype] * size
    assert error.abs().max() <= 0.05 * size


def assert_product(weight, values, tokens, dtype, bias=False):
    """A matmul of random activations keeps the contract, and gives the same bits again."""
    device = weight.data.device
    x = activations(tokens, weight.layout.width, dtype=dtype, device=device)
    bias = activations(weight.layout.rows, dtype=dtype, device=device, seed=2) if bias else None
    actual = matmul(x, weight, bias)
    assert_contract(actual, x.double() @ values[0].double().T + (0 if bias is None else bias))
    assert_same_bits(matmul(x, weight, bias), actual)
