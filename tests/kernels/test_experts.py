"""`routed_experts` against float64 on the exact weights."""

import pytest
import torch
import torch.nn.functional as functional

from gguf_kernels import (
    FORMATS,
    Experts,
    Layout,
    PackedWeight,
    Segment,
    allocate,
    experts,
    routed_experts,
    routing,
    warm_up,
)
from gguf_kernels.device import runs_triton
from tests.kernels.blocks import activations, assert_contract, assert_same_bits, random_weight
from tests.kernels.compiling import nothing_compiles
from tools.random_weights import BY_NAME, exact, random_rows

BF16 = torch.bfloat16
GATES = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "swigluoai": lambda gate: gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)),
}


def make_layer(gate, up, down, device, count=4, width=256, hidden=256, dtype=torch.float32, **options):
    gate_up, first = random_weight([(gate, hidden), (up, hidden)], width, device, dtype, experts=count)
    down, second = random_weight([(down, width)], hidden, device, dtype, experts=count)
    return Experts(gate_up, down, **options), (first, second)


def choose(tokens, known, top, device):
    weights, ids = torch.rand(tokens, known, generator=torch.Generator().manual_seed(tokens)).topk(top)
    return ids.to(device), weights.to(device)


def reference(x, ids, weights, layer, values):
    held = ids if layer.expert_map is None else torch.where(ids < 0, -1, layer.expert_map[ids])
    total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert, (first, second) in enumerate(zip(*values, strict=True)):
        biases = [0 if bias is None else bias[expert] for bias in (layer.gate_up_bias, layer.down_bias)]
        gate, up = (x.double() @ first.double().T + biases[0]).chunk(2, 1)
        hidden = GATES[layer.activation](gate) * (up.clamp(-7, 7) + 1 if layer.activation == "swigluoai" else up)
        total += (hidden @ second.double().T + biases[1]) * (weights * (held == expert)).sum(1, keepdim=True)
    return total


def check(layer, values, ids, weights, dtype, size=1.0):
    x = activations(len(ids), layer.gate_up.layout.width, dtype=dtype, device=ids.device) * size
    actual = routed_experts(x, ids, weights, *layer)
    assert_contract(actual, reference(x, ids, weights, layer, values))
    assert_same_bits(routed_experts(x, ids, weights, *layer), actual)
    return actual


@pytest.mark.parametrize("entry", FORMATS.values(), ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_format_keeps_the_contract(entry, dtype, device, pretend):
    if dtype == BF16:
        pretend(multiprocessors=1)  # for which these experts are large
    layer, values = make_layer(*[entry.name] * 3, device)
    for tokens in (3, 150):
        check(layer, values, *choose(tokens, 4, 2, device), dtype)


def test_gate_up_and_down_may_each_have_a_type(device):
    layer, values = make_layer("Q4_K", "IQ3_S", "Q6_K", device, count=32, width=2048, hidden=512)
    for tokens in (1, 7, 40, 90, 600):
        check(layer, values, *choose(tokens, 32, 4, device), BF16)


@pytest.mark.parametrize("activation", [*list(GATES)[:-1], pytest.param("swigluoai", marks=pytest.mark.interpreted)])
def test_activations_biases_and_a_map_of_the_experts_held(activation, device):
    biases = {
        name: activations(2, rows, dtype=torch.float16, device=device)
        for name, rows in (("gate_up_bias", 64), ("down_bias", 96))
    }
    expert_map = torch.tensor([-1, 1, -1, 0], dtype=torch.int32, device=device)
    layer, values = make_layer(*["Q4_0"] * 3, device, 2, 96, 32, activation=activation, expert_map=expert_map, **biases)
    ids, weights = choose(24, 4, 3, device)
    ids[[0, 9]] = -1
    actual = check(layer, values, ids, weights, torch.float16, size=8.0)
    assert not actual[[0, 9]].any()


@pytest.mark.interpreted
@pytest.mark.parametrize("pairs", [5, 100, 600])
def test_routes_list_each_experts_pairs_in_order(pairs, device):
    if not runs_triton(torch.device(device)):
        pytest.skip("only Triton's path has routes")
    ids = torch.randint(-1, 7, (pairs,), generator=torch.Generator().manual_seed(pairs), dtype=torch.int32)
    runs = [(expert, run.tolist()) for expert in range(7) for run in torch.where(ids == expert)[0].split(8) if len(run)]
    expected = [len(runs), *(value for expert, run in runs for value in (expert, *run, *[-1] * (8 - len(run))))]
    assert routing.route(ids.to(device), None, 7, 7, tile=8)[: len(expected)].tolist() == expected


def test_a_batch_of_only_padding_gives_zeros_and_no_tokens_give_no_rows(device):
    layer, _ = make_layer(*["Q4_K"] * 3, device)
    for tokens in (5, 0):
        ids, weights = choose(tokens, 4, 2, device)
        x = torch.full((tokens, 256), torch.nan, dtype=BF16, device=device)
        assert torch.equal(routed_experts(x, ids.fill_(-1), weights, *layer), torch.zeros_like(x))


@pytest.mark.parametrize("scratch", [experts.SCRATCH_BYTES, 50 << 20], ids=["at once", "in chunks"])
def test_more_than_65535_pairs(scratch, device, monkeypatch):
    monkeypatch.setattr(experts, "SCRATCH_BYTES", scratch)
    layer, values = make_layer(*["Q4_K"] * 3, device, count=9)
    check(layer, values, *choose(8300, 9, 8, device), torch.float16)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, ids, weights, layer: (x, ids[:1], weights, *layer), "ids and weights"),
        (lambda x, ids, weights, layer: (x, ids, weights, layer.gate_up, layer.gate_up), "does not fit"),
        (lambda x, ids, weights, layer: (x, ids, weights, *layer[:2], "relu"), "Unknown activation 'relu'"),
    ],
)
def test_wrong_arguments_raise(call, words):
    layer, _ = make_layer(*["Q4_K"] * 3, "cpu")
    with pytest.raises(ValueError, match=words):
        routed_experts(*call(torch.zeros(2, 256), *choose(2, 4, 2, "cpu"), layer))


@pytest.mark.gpu
def test_after_the_warm_up_nothing_compiles_and_a_graph_follows_new_choices():
    layer, values = make_layer("Q4_K", "IQ4_XS", "Q6_K", "cuda", count=16, width=512, dtype=BF16)
    warm_up(experts=[(layer, 4)])
    with nothing_compiles():
        for tokens in (1, 2, 16, 17, 50, 100, 200, 1000):
            x, (ids, weights) = activations(tokens, 512, dtype=BF16, device="cuda"), choose(tokens, 16, 4, "cuda")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # capture fails if anything waits for the host
                out = routed_experts(x, ids, weights, *layer)
            ids.copy_(15 - ids)
            graph.replay()
            assert_contract(out, reference(x, ids, weights, layer, values))


@pytest.mark.gpu
def test_the_last_of_more_than_two_billion_weights_is_right_within_the_scratch_limit():
    entry, count, parts, values = BY_NAME["Q8_0"], 260, [], []
    for rows, width in ((2048, 4096), (4096, 1024)):
        layout = Layout((Segment(entry.type, rows),), (range(width),), BF16, experts=count)
        parts.append(PackedWeight(allocate(layout, "cuda"), layout))
        parts[-1].write(raw := random_rows(entry, rows, width), expert=count - 1)
        values.append(exact(raw, entry)[None].cuda())
    layer, x = Experts(*parts), activations(16384, 4096, dtype=BF16, device="cuda")
    ids, weights = choose(len(x), count, 8, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before, out = torch.cuda.memory_allocated(), routed_experts(x, ids, weights, *layer)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 512 << 20
    chosen = (ids == count - 1).any(1)
    assert_contract(out[chosen], reference(x, ids - (count - 1), weights, layer, values)[chosen])
