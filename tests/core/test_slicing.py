"""Each rank packs its own slice, and the slices together compute the whole layer."""

import numpy as np
import pytest
import torch

import gguf_kernels
from gguf_core import decoder
from gguf_core.engine.packed import PackedMatrix
from gguf_core.engine.reading import dense_values
from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.plan import plan_model, plan_weights
from gguf_core.slicing import Piece, cut_columns, cut_rows, output_rows, share
from tests.support import Contents, Tensor, dense_twin, mixed_file, model_file

NVFP4 = 40


def weights_of(path, module, *names):
    """The file's weights, and their values by way of the `gguf` package."""
    packed, dense = (plan_model(open_model(file)).weights for file in (path, dense_twin(path)))
    keys = [f"model.layers.0.{module}.{name}.weight" for name in names]
    return [packed[key] for key in keys], [dense_values(dense[key]) for key in keys]


def packed(pieces, inputs, experts=None):
    matrix = PackedMatrix(pieces, inputs, torch.float32, len(experts) if experts else 1)
    parameter = matrix.allocate()
    matrix.fill(parameter, experts)
    return matrix.on(parameter)


def activations(width):
    return torch.randn(5, width, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_each_rank_gets_its_own_heads_also_with_fewer_kv_heads_than_ranks(ranks):
    weights, (q, k, v) = weights_of(mixed_file("llama"), "self_attn", "q_proj", "k_proj", "v_proj")
    x, kv_ranks = activations(256), min(ranks, 2)
    for rank in range(ranks):
        rows = output_rows([256, 128, 128], [256 // ranks, 128 // kv_ranks, 128 // kv_ranks], rank, ranks)
        own = [q.chunk(ranks)[rank], *(part.chunk(kv_ranks)[rank * kv_ranks // ranks] for part in (k, v))]
        assert_close(gguf_kernels.matmul(x, packed(cut_rows(weights, rows), range(256))), x @ torch.cat(own).T)


@pytest.mark.parametrize(("family", "module", "name", "ranks"), [
    ("llama", "mlp", "down_proj", 8),  # cuts each block in four
    ("qwen35", "linear_attn", "out_proj", 1),
    ("qwen35", "linear_attn", "out_proj", 2),
    ("qwen35moe", "linear_attn", "out_proj", 2),
    ("qwen35moe", "linear_attn", "out_proj", 4),
])  # fmt: skip
def test_columns_are_split_inside_blocks_and_across_reordered_heads(family, module, name, ranks):
    (weight,), (dense,) = weights_of(model_file(family, "Q4_K_M"), module, name)
    rows, width = dense.shape
    x = activations(width)
    for rank in range(ranks):
        held = share(width, width // ranks, rank, ranks)
        ours = gguf_kernels.matmul(x[:, held], packed([Piece(weight, range(rows))], held))
        assert_close(ours, x[:, held] @ dense[:, held].T)


def test_a_split_finer_than_the_kernels_allow_is_refused():
    (weight,), _ = weights_of(model_file("llama", "Q4_K_M"), "mlp", "down_proj")
    with pytest.raises(GGUFError, match="cannot be split over 32 ranks"):
        cut_columns(weight, range(16))


def routed(weights, x, ids, experts, held):
    gate, up, down = weights
    expert_map = torch.tensor([experts.index(e) if e in experts else -1 for e in range(6)], dtype=torch.int32)
    gate_up = packed([Piece(gate, held), Piece(up, held)], range(256), experts)
    down = packed([Piece(down, range(256))], held, experts)
    return gguf_kernels.routed_experts(x, ids, torch.ones(ids.shape), gate_up, down, expert_map=expert_map)


def routed_densely(dense, x, ids):
    gate, up, down = (matrices[ids.long()] for matrices in dense)
    inner = torch.nn.functional.silu(torch.einsum("tkfh,th->tkf", gate, x)) * torch.einsum("tkfh,th->tkf", up, x)
    return torch.einsum("tkhf,tkf->th", down, inner)


IDS = torch.tensor([[0, 5], [1, 4], [2, 3], [3, 0], [5, 4]], dtype=torch.int32)


@pytest.mark.parametrize("shares", [
    [(range(6), range(start, start + 64)) for start in range(0, 256, 64)],
    [(range(3), range(256)), (range(3, 6), range(256))],
    [(range(0, 6, 2), range(256)), (range(1, 6, 2), range(256))],
], ids=["tensor parallel", "experts in blocks", "experts round robin"])  # fmt: skip
@pytest.mark.parametrize("flags", [(), ("--fuse-gate-up-exps",)], ids=["separate", "fused"])
def test_the_ranks_experts_add_up(shares, flags):
    path = model_file("qwen35moe", "Q4_K_M", *flags)
    weights, dense = weights_of(path, "mlp.experts", "gate_proj", "up_proj", "down_proj")
    x = activations(256)
    assert_close(sum(routed(weights, x, IDS, *held) for held in shares), routed_densely(dense, x, IDS))


def test_nvfp4_scales_apply_to_each_tensor_and_each_expert(tmp_path):
    random, tensors, dense = np.random.default_rng(0), {"ffn_gate_inp.weight": Tensor.of(np.zeros((6, 256)))}, []
    for suffix, stack in (("_exps", (6,)), ("", ())):
        for part in ("gate", "up", "down"):
            blocks = random.integers(0, 256, (*stack, 256, 4, 36), np.uint8)
            blocks[..., :4] = random.integers(0x20, 0x40, (*stack, 256, 4, 4))
            tensor = Tensor(NVFP4, (*stack, 256, 256), blocks.reshape(*stack, 256, -1))
            scales = random.uniform(0.01, 0.05, stack or 1).astype(np.float32)
            parts = {"weight": tensor, "scale": Tensor.of(scales), "input_scale": Tensor.of(scales + 1)}
            tensors |= {f"ffn_{part}{suffix}.{kind}": value for kind, value in parts.items()}
            dense.append(torch.tensor(tensor.values() * scales.reshape(*stack, 1, 1)))
    header = open_model(Contents({}, tensors).write(tmp_path / "nvfp4.gguf"))
    _, *weights = plan_weights(header, [*decoder.routed_experts(256, 256, 6), *decoder.gated_mlp(256, 256)]).values()
    x = activations(256)

    assert_close([dense_values(weight) for weight in weights], dense)
    halves = (routed(weights[:3], x, IDS, range(first, 6, 2), range(256)) for first in (0, 1))
    assert_close(sum(halves), routed_densely(dense[:3], x, IDS))
    gate_up = packed(cut_rows(weights[3:5], [range(512)]), range(256))
    assert_close(gguf_kernels.matmul(x, gate_up), x @ torch.cat(dense[3:5]).T)
