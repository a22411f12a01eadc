"""`matmul` on awkward activations, on both sides of the token limit, and in graphs."""

import pytest
import torch

from gguf_kernels import Layout, PackedWeight, Segment, allocate, embedding, feed_forward, linear, matmul, warm_up
from tests.kernels.blocks import (
    RMS_LIMITS,
    activations,
    assert_contract,
    assert_product,
    assert_same_bits,
    random_weight,
)
from tests.kernels.compiling import nothing_compiles
from tools.random_weights import BY_NAME, exact, random_rows

BF16 = torch.bfloat16


@pytest.mark.parametrize("tokens", [4, 100])
@pytest.mark.parametrize("outliers", [torch.full((32,), 3000.0), torch.tensor([1e5])], ids=["32 of 3000", "one of 1e5"])
def test_huge_activations_stay_finite_and_right(outliers, tokens, device):
    weight, values = random_weight([("Q4_K", 128)], 512, device)
    x = activations(tokens, 512, dtype=BF16, device=device)
    x[:, 64 : 64 + len(outliers)] = outliers
    assert_contract(matmul(x, weight), x.double() @ values[0].double().T)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:5, 1:97], lambda x: x[:96, :5].T, lambda x: x[:10:2, :192:2], lambda x: x[:6, :96].view(2, 3, 96)],
    ids=["offset", "transposed", "strided", "three axes"],
)
def test_any_view_of_activations_is_read_within_its_bounds(view, device):
    weight, values = random_weight([("Q8_0", 6)], 96, device)
    x = view(torch.full((128, 256), torch.nan, dtype=BF16, device=device))
    x.copy_(activations(*x.shape, dtype=BF16, device=device))
    assert_contract(matmul(x, weight), x.double() @ values[0].double().T)


def test_no_tokens_give_no_rows(device):
    weight, _ = random_weight([("Q8_0", 6)], 96, device)
    assert matmul(torch.empty(0, 96, dtype=BF16, device=device), weight).shape == (0, 6)
    assert embedding(torch.empty(0, dtype=torch.int64, device=device), weight, BF16).shape == (0, 96)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_dense_path_works_in_chunks(dtype, device, monkeypatch):
    monkeypatch.setenv("VLLM_GGUF_MMQ_MAX_TOKENS", "0")
    monkeypatch.setattr(linear, "DENSE_SCRATCH_BYTES", 100_000)
    assert_product(*random_weight([("Q4_K", 200), ("Q6_K", 100)], 512, device), 9, dtype, bias=True)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("activation", "opening", "limit"),
    [("silu", torch.nn.SiLU(), "64"), ("gelu_tanh", torch.nn.GELU("tanh"), "0"), ("gelu", torch.nn.GELU(), "64")],
)
def test_a_gated_activation_is_applied_on_the_way_in(activation, opening, limit, device, monkeypatch):
    monkeypatch.setenv("VLLM_GGUF_MMQ_MAX_TOKENS", limit)
    weight, values = random_weight([("Q8_0", 70)], 160, device)
    x = activations(320, 5, dtype=torch.float16, device=device).T
    gate, up = x.double().chunk(2, 1)
    assert_contract(matmul(x, weight, activation=activation), opening(gate) * up @ values[0].double().T)


def assert_feed_forward(gate_up, down, tokens, dtype):
    """Each argument is a weight and its values. Two matmuls in a row may have twice the error of one."""
    x = activations(tokens, gate_up[0].layout.width, dtype=dtype, device=down[1].device)
    gate, up = (x.double() @ gate_up[1][0].double().T).chunk(2, 1)
    expected, actual = torch.nn.functional.silu(gate) * up @ down[1][0].double().T, feed_forward(x, gate_up[0], down[0])
    assert (actual - expected).norm() <= 2 * RMS_LIMITS[dtype] * expected.norm()
    assert ((actual - expected).norm(dim=1) <= 0.05 * expected.norm(dim=1)).all()
    assert_same_bits(feed_forward(x, gate_up[0], down[0]), actual)


@pytest.mark.parametrize(
    "segments",
    [
        pytest.param([("Q8_0", 256)], marks=pytest.mark.interpreted, id="one type"),
        pytest.param([("Q8_0", 192)], id="a short step"),
        pytest.param([("Q4_K", 128), ("Q6_K", 128)], id="two types"),
    ],
)
def test_a_feed_forward_block_equals_its_parts(segments, device):
    gate_up = random_weight(segments, 1024, device)
    down = random_weight([("Q4_0", 70)], gate_up[0].layout.rows // 2, device)
    for tokens in (1, 19):
        assert_feed_forward(gate_up, down, tokens, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("multiprocessors", [5, 27, 132])
def test_a_feed_forward_block_is_right_however_its_tiles_are_shared(multiprocessors, pretend):
    pretend(multiprocessors=multiprocessors)
    gate_up, down = (
        random_weight([("Q4_K", 8704)], 4096, "cuda", BF16),
        random_weight([("Q6_K", 4096)], 4352, "cuda", BF16),
    )
    warm_up(feed_forwards=[(gate_up[0], down[0], "silu")])
    with nothing_compiles():
        for tokens in (1, 4, 5, 16, 17, 33, 64, 65, 129, 256, 300, 700, 896, 4096):
            assert_feed_forward(gate_up, down, tokens, BF16)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, weight: matmul(x[:, :64], weight), ValueError, "takes 96 columns"),
        (lambda x, weight: matmul(x, weight, activation="silu"), ValueError, "takes 192 columns"),
        (lambda x, weight: matmul(x, weight, activation="relu"), ValueError, "Unknown activation 'relu'"),
        (lambda x, weight: feed_forward(x, weight, weight), ValueError, "`down` does not fit `gate_up`"),
        (lambda x, weight: matmul(x.int(), weight), TypeError, "bfloat16, float16 or float32"),
        (lambda x, weight: matmul(x, weight, x[0, :5]), ValueError, r"bias .* \(6,\)"),
        (lambda x, weight: embedding(x[0], weight, BF16), TypeError, "int32 or int64"),
    ],
)
def test_wrong_arguments_raise(call, error, words, device):
    weight, _ = random_weight([("Q8_0", 6)], 96, device)
    with pytest.raises(error, match=words):
        call(activations(2, 96, dtype=BF16, device=device), weight)


def test_torch_compile_sees_one_graph_for_any_number_of_tokens(device):
    weight, _ = random_weight([("Q8_0", 64)], 96, device)
    compiled = torch.compile(
        lambda x: matmul(x, PackedWeight(weight.data, weight.layout)), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for tokens in (3, 2000):
        x = activations(tokens, 96, dtype=BF16, device=device)
        assert_same_bits(compiled(x), matmul(x, weight))


@pytest.mark.gpu
def test_activations_on_another_device_raise():
    weight, _ = random_weight([("Q8_0", 6)], 96, "cuda")
    with pytest.raises(ValueError, match="`x` is on cpu"):
        matmul(torch.zeros(1, 96, dtype=BF16), weight)


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "kernel"), [("8", "gguf_matmul"), ("7", "gguf_dequantize")])
def test_the_token_limit_can_be_set(setting, kernel, monkeypatch):
    weight, _ = random_weight([("Q8_0", 64)], 96, "cuda")
    monkeypatch.setenv("VLLM_GGUF_MMQ_MAX_TOKENS", setting)
    with torch.profiler.profile() as profile:
        matmul(activations(8, 96, dtype=BF16, device="cuda"), weight).cpu()
    assert {event.name for event in profile.events()} & {"gguf_matmul", "gguf_dequantize"} == {kernel}


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [86, None], ids=["as an sm_86", "portable"])
def test_the_settings_of_other_cards_are_right_on_this_one(capability, pretend):
    if capability and torch.version.hip:
        pytest.skip("ROCm cannot run PTX")
    pretend(capability=capability, multiprocessors=20, shared_bytes=101376)
    weight, values = random_weight([("Q4_K", 2048), ("Q6_K", 512)], 2048, "cuda")
    for tokens in (1, 16, 30, 64, 200):
        assert_product(weight, values, tokens, BF16)


@pytest.mark.gpu
def test_nothing_compiles_after_the_warm_up():
    weight, values = random_weight([("Q4_K", 4096), ("Q6_K", 2048)], 4096, "cuda", BF16)
    warm_up(dense=[(weight, True)], embeddings=[weight], gated=[(weight, "silu")])
    with nothing_compiles():
        for tokens in (*range(1, 35), 48, 64, 65, 128, 129, 256, 300, 512, 1000, 1025, 4096):
            assert_product(weight, values, tokens, BF16, bias=True)
            x = activations(tokens, 8192, dtype=BF16, device="cuda")
            gated = torch.nn.functional.silu(x[:, :4096].double()) * x[:, 4096:]
            assert_contract(matmul(x, weight, x.new_zeros(6144), "silu"), gated @ values[0].double().T)
            embedding(torch.arange(tokens + 1, device="cuda")[1:], weight, BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 128])
def test_chains_of_layers_on_two_streams_replay_right_in_a_graph(tokens):
    """Launches overlap, so a missing wait or a shared counter would show as other bits."""
    weight, _ = random_weight([("Q4_K", 1536), ("Q6_K", 256), ("Q8_0", 256)], 2048, "cuda")
    inputs = [activations(tokens, 2048, dtype=BF16, device="cuda", seed=seed) for seed in (1, 2)]

    def chain(x, after_each=lambda: None):
        for _ in range(12):
            x = matmul(x, weight)
            after_each()
        return x

    chain(inputs[0])
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            outputs = [chain(inputs[0])]
        outputs.append(chain(inputs[1]))
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(20):
        for x in inputs:
            x.normal_()
        graph.replay()
        for x, output in zip(inputs, outputs, strict=True):
            assert_same_bits(output, chain(x, torch.cuda.synchronize))


@pytest.mark.gpu
def test_a_head_of_more_than_two_billion_weights_is_right_and_never_unpacked_whole():
    entry, rows, width = BY_NAME["Q8_0"], 248_320, 8704
    layout = Layout((Segment(entry.type, rows),), (range(width),), BF16)
    weight, raw = PackedWeight(allocate(layout, "cuda"), layout), random_rows(entry, 64, width)
    weight.write(raw, row=rows - 64)
    values = exact(raw, entry).cuda()
    assert_same_bits(embedding(torch.tensor([rows - 1], device="cuda"), weight, torch.float32), values[-1:])
    for tokens in (1, 128, 4400):
        x = activations(tokens, width, dtype=BF16, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before, out = torch.cuda.memory_allocated(), matmul(x, weight)
        assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 512 << 20
        assert_contract(out[:, -64:], x.double() @ values.double().T)
