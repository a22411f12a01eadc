"""vLLM's layers, built for each of 2, 4 and 8 ranks in turn, together compute the whole layer.

On a GPU that is our kernels in bf16 on the packed slices. The reference is float64 on the exact weights.
"""

import contextlib
from dataclasses import replace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks import synthetic
from gguf_core.engine.reading import dense_values
from gguf_core.errors import GGUFError
from tests.engine.running import ON_GPU
from tests.kernels.blocks import RMS_LIMITS, activations
from tests.support import Contents, Tensor
from tools.random_weights import BY_NAME, QUANTIZED, random_rows
from tools.ranks import numbered, one_process

DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
# 768 columns cut a block on any number of ranks. There are fewer KV heads than ranks, and 520 tokens need padding.
SMALL = synthetic.Shape("qwen35moe", 4, 256, 768, 8, 2, 128, 520, delta_key_heads=8, delta_value_heads=24, experts=10)
DELTA_NET, ATTENTION = "layers.0", "layers.3"
TOP = 4


class Ranks:
    """Checks the layers of one file."""

    def __init__(self, config, tokens):
        self.config, self.sizes, self.tokens = config, config.model_config.hf_text_config, tokens

    def exact(self, *modules):
        weights = self.config.quant_config.weights
        return [dense_values(weights[f"{module}.weight"]).to(DEVICE, torch.float64) for module in modules]

    def build(self, ranks, layer_class, prefix, *sizes, replicas=1, **options):
        layers = []
        for rank in range(ranks):
            self.config.compilation_config.static_forward_context.clear()
            with numbered(rank, ranks, replicas), set_default_torch_dtype(DTYPE), torch.device(DEVICE):
                layer = layer_class(*sizes, **options, quant_config=self.config.quant_config, prefix=prefix)
            layers.append(layer := getattr(layer, "routed_experts", layer))
            assert {parameter.dtype for parameter in layer.quant_method.load(layer)} == {torch.uint8}
        return layers

    def inputs(self, width):
        return [activations(count, width, dtype=DTYPE, device=DEVICE) for count in self.tokens]

    def check_outputs(self, parts, units, layer_class, prefix, *sizes):
        """Each part is split by itself, into no more pieces than it has `units`."""
        for ranks in (2, 4, 8):
            for rank, layer in enumerate(self.build(ranks, layer_class, prefix, *sizes, bias=False)):
                pieces = [min(ranks, count) for count in units]
                own = torch.cat([part.chunk(n)[rank * n // ranks] for part, n in zip(parts, pieces, strict=True)])
                for x in self.inputs(own.shape[1]):
                    assert_close(layer.quant_method.apply(layer, x), x.double() @ own.T, prefix, rank, ranks)

    def check_inputs(self, prefix):
        (whole,) = self.exact(prefix)
        for ranks in (2, 4, 8):
            layers = self.build(ranks, RowParallelLinear, prefix, *whole.shape[::-1], bias=False)
            for x in self.inputs(whole.shape[1]):
                pairs = zip(layers, x.chunk(ranks, 1), strict=True)
                total = sum(layer.quant_method.apply(layer, own.contiguous()).double() for layer, own in pairs)
                assert_close(total, x.double() @ whole.T, prefix, ranks)

    def check_attention(self):
        sizes, module = self.sizes, f"{ATTENTION}.self_attn"
        heads = [2 * sizes.num_attention_heads, sizes.num_key_value_heads]  # each query has a gate
        parts = self.exact(*(f"{module}.{name}_proj" for name in "qkv"))
        shape = (sizes.hidden_size, sizes.head_dim, *heads)
        self.check_outputs(parts, [*heads, heads[1]], QKVParallelLinear, f"{module}.qkv_proj", *shape)
        self.check_inputs(f"{module}.o_proj")

    def check_delta_net(self):
        module = f"{DELTA_NET}.linear_attn"
        mixed, gates = self.exact(f"{module}.in_proj_qkv", f"{module}.in_proj_z")
        keys = (len(mixed) - len(gates)) // 2
        self.check_merged([*mixed.split([keys, keys, len(gates)]), gates], f"{module}.in_proj_qkvz")
        self.check_inputs(f"{module}.out_proj")

    def check_feed_forward(self, module):
        self.check_merged(self.exact(f"{module}.gate_proj", f"{module}.up_proj"), f"{module}.gate_up_proj")
        self.check_inputs(f"{module}.down_proj")

    def check_merged(self, parts, prefix):
        rows = [len(part) for part in parts]
        self.check_outputs(parts, rows, MergedColumnParallelLinear, prefix, self.sizes.hidden_size, rows)

    def check_tables(self):
        embedding, head = self.exact("embed_tokens", "lm_head")
        for ranks in (2, 4, 8):
            rows = []
            for layer in self.build(ranks, VocabParallelEmbedding, "embed_tokens", *embedding.shape):
                ids = torch.arange(layer.num_embeddings_per_partition, device=DEVICE)
                rows.append(layer.quant_method.embedding(layer, ids))
            assert torch.equal(torch.cat(rows)[: len(embedding)], embedding.to(DTYPE))
            layers = self.build(ranks, ParallelLMHead, "lm_head", *head.shape)
            for x in self.inputs(head.shape[1]):
                logits = torch.cat([layer.quant_method.apply(layer, x) for layer in layers], 1)
                assert_close(logits[:, : len(head)], x.double() @ head.T, "lm_head", ranks)

    def check_experts(self):
        module = f"{DELTA_NET}.mlp.experts"
        gate, up, down = self.exact(*(f"{module}.{name}_proj" for name in ("gate", "up", "down")))
        experts, width, hidden = gate.shape
        cases = []
        for x in self.inputs(hidden):
            scores = activations(len(x), experts, dtype=torch.float32, device=DEVICE, seed=2).div(4).softmax(1)
            weights, ids = scores.topk(TOP)
            results = (torch.nn.functional.silu(x.double() @ gate.mT) * (x.double() @ up.mT)) @ down.mT
            expected = torch.einsum("te,eth->th", torch.zeros_like(scores).scatter(1, ids, weights).double(), results)
            cases.append((x, weights, ids.int(), expected))
        sizes = {"num_experts": experts, "top_k": TOP, "hidden_size": hidden, "intermediate_size": width}
        for whole_experts in (False, True):
            self.config.parallel_config.enable_expert_parallel = whole_experts
            for ranks, replicas in ((2, 1), (4, 1), (8, 1), (2, 2), (8, 2)):
                layers = self.build(ranks, FusedMoEFactory, module, replicas=replicas, **sizes)
                assert all((layer.expert_map is not None) == whole_experts for layer in layers)
                for x, weights, ids, expected in cases:
                    total = sum(
                        layer.quant_method.apply(layer, x, weights, ids, None, None).double() for layer in layers
                    )
                    assert_close(total, expected, module, ranks, replicas, whole_experts)


def assert_close(actual, expected, *where):
    """The contract of one matmul, which the ranks' sum must keep too."""
    assert actual.shape == expected.shape, where
    error, size = actual.double() - expected, expected.square().mean().sqrt()
    assert error.square().mean().sqrt() <= RMS_LIMITS[DTYPE] * size, where
    assert error.abs().max() <= 0.05 * size, where


@pytest.fixture
def ranks_of(configure):
    with contextlib.ExitStack() as stack:

        def ranks_of(path, tokens=(5,)):
            config = configure(path, dtype=str(DTYPE).removeprefix("torch."), enforce_eager=True)
            stack.enter_context(one_process(config))
            return Ranks(config, tokens)

        yield ranks_of


def small_file(folder, kind, expert_width=768):
    """The matrices that are checked are random blocks of this type, or of Q5_0 where a row has no room for them."""
    synthetic.write(SMALL, folder / "synthetic.gguf", hollow=True)
    contents = Contents.read(folder / "synthetic.gguf")
    contents.metadata["qwen35moe.expert_feed_forward_length"] = expert_width
    for seed, (name, tensor) in enumerate(contents.tensors.items()):
        shape = [expert_width if size == 768 and "_exps" in name else size for size in tensor.shape]
        if tensor.type and ("_exps" in name or not name.startswith(("blk.1.", "blk.2.", "blk.4."))):
            entry = BY_NAME["Q5_0" if shape[-1] % BY_NAME[kind].block_size else kind]
            contents.tensors[name] = Tensor(entry.type, tuple(shape), random_rows(entry, *shape, seed=seed).numpy())
    return contents.write(folder / "small.gguf")


@pytest.mark.parametrize(
    "kind", [pytest.param(entry.name, marks=[] if entry.name == "Q4_K" else pytest.mark.slow) for entry in QUANTIZED]
)
def test_every_kind_of_layer_in_every_type(ranks_of, kind, tmp_path):
    ranks = ranks_of(small_file(tmp_path, kind))
    ranks.check_attention()
    ranks.check_delta_net()
    ranks.check_feed_forward(f"{DELTA_NET}.mlp.shared_expert")
    ranks.check_tables()
    ranks.check_experts()


@pytest.mark.parametrize("kind", ["Q4_K", pytest.param("Q1_0", marks=pytest.mark.slow)])
def test_experts_of_640_columns_which_eight_ranks_share_unequally(ranks_of, kind, tmp_path):
    ranks_of(small_file(tmp_path, kind, expert_width=640)).check_experts()


def test_experts_that_are_too_narrow_for_the_ranks_are_refused(ranks_of, tmp_path):
    with pytest.raises(GGUFError, match=r"128 columns of 'blk.0.ffn_down_exps.weight' cannot be split over 8 ranks"):
        ranks_of(small_file(tmp_path, "Q4_K", expert_width=128)).check_experts()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35-27b", "qwen35-35b-a3b"])
def test_layers_of_a_real_size(ranks_of, name, tmp_path):
    """For one token, a batch with drafts, and a prompt that takes the dense GEMM."""
    shape = synthetic.MODELS[name]
    synthetic.write(replace(shape, layers=4, vocabulary=4000, experts=min(shape.experts, 16)), tmp_path / "model.gguf")
    ranks = ranks_of(tmp_path / "model.gguf", tokens=(1, 48, 1100) if ON_GPU else (2,))
    ranks.check_attention()
    ranks.check_delta_net()
    ranks.check_feed_forward(f"{DELTA_NET}.mlp.shared_expert" if shape.experts else f"{DELTA_NET}.mlp")
    ranks.check_tables()
    if shape.experts:
        ranks.check_experts()
