"""Quantized linear layers, embeddings and heads."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import gguf_kernels
from gguf_core.engine.packed import KernelUses, PackedMatrix, PackedMethod, config_mismatch, require_shape
from gguf_core.plan import Weight
from gguf_core.slicing import Piece, cut_rows, output_rows, share


class _SingleMatrixMethod(PackedMethod):
    """A layer whose one uint8 parameter keeps the name `weight`, by which LoRA and tying find it."""

    matrix: PackedMatrix

    def load(self, layer: Any) -> Iterator[torch.nn.Parameter]:
        self.matrix.fill(layer.weight)
        yield layer.weight

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return gguf_kernels.matmul(x, self.matrix.on(layer.weight), bias)


class GGUFLinearMethod(_SingleMatrixMethod, LinearMethodBase):
    """Any linear layer. A fused one stacks several weights, each of its own type."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        totals = _output_sizes(layer)
        require_shape(self.weights, (sum(totals), input_size))
        rows = output_rows(totals, output_partition_sizes, layer.tp_rank, layer.tp_size)
        inputs = share(input_size, input_size_per_partition, layer.tp_rank, layer.tp_size)
        self.matrix = PackedMatrix(cut_rows(self.weights, rows), inputs, params_dtype)
        layer.register_parameter("weight", self.matrix.allocate())

    def declare_kernels(self, layer: Any, uses: KernelUses) -> None:
        leaves_bias = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank)
        uses.dense.append((self.matrix.on(layer.weight), layer.bias is not None and not leaves_bias))


def _output_sizes(layer: Any) -> list[int]:
    """The sizes of a layer's outputs in the checkpoint."""
    if isinstance(layer, QKVParallelLinear):  # whose own list counts replicated heads again
        heads, kv_heads = layer.total_num_heads, layer.total_num_kv_heads
        return [heads * layer.head_size, kv_heads * layer.head_size, kv_heads * layer.v_head_size]
    return list(getattr(layer, "output_sizes", [layer.output_size]))


class GGUFEmbeddingMethod(_SingleMatrixMethod, QuantizeMethodBase):
    """An embedding or a head. `tied` says that one table serves as both."""

    def __init__(self, weight: Weight, tied: bool) -> None:
        self.weights, self.tied = [weight], tied

    def create_weights(self, layer: Any, *sizes: Any, params_dtype: torch.dtype, **extra_weight_attrs: Any) -> None:
        require_shape(self.weights, (layer.org_vocab_size, layer.embedding_dim))
        shard = layer.shard_indices
        rows = range(shard.org_vocab_start_index, shard.org_vocab_end_index)
        spare = layer.num_embeddings_per_partition - len(rows)
        self.matrix = PackedMatrix(
            [Piece(self.weights[0], rows)], range(layer.embedding_dim), params_dtype, padding=spare
        )
        layer.register_parameter("weight", _no_table() if self._borrows_table(layer) else self.matrix.allocate())

    def load(self, layer: Any) -> Iterator[torch.nn.Parameter]:
        if not self._borrows_table(layer):
            yield from super().load(layer)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        if not self.tied:
            raise config_mismatch(self.weights[0], "it ties the head to the embedding, but the file has both")
        # The method must go with the table: under `--load-format dummy`, some models keep a dense embedding.
        layer.weight, layer.quant_method = embed_tokens.weight, embed_tokens.quant_method
        return layer

    def embedding(self, layer: Any, input_: torch.Tensor) -> torch.Tensor:
        return gguf_kernels.embedding(input_, self.matrix.on(layer.weight), self.matrix.layout.dtype)

    def declare_kernels(self, layer: Any, uses: KernelUses) -> None:
        packed, is_head = self.matrix.on(layer.weight), isinstance(layer, ParallelLMHead)
        if not is_head:
            uses.embeddings.append(packed)
        if is_head or self.tied:  # some models use the embedding module itself as their head
            uses.dense.append((packed, getattr(layer, "bias", None) is not None))

    def _borrows_table(self, layer: Any) -> bool:
        """A tied head is handed the embedding's parameter, which has the same layout."""
        return self.tied and isinstance(layer, ParallelLMHead)


class BorrowedTableMethod(PackedMethod, QuantizeMethodBase):
    """A drafter's embedding or head. vLLM puts the target's in its place after the load, so it takes no memory."""

    weights: Sequence[Weight] = ()

    def create_weights(self, layer: Any, *sizes: Any, **extra_weight_attrs: Any) -> None:
        layer.register_parameter("weight", _no_table())

    def load(self, layer: Any) -> Iterator[torch.nn.Parameter]:
        yield layer.weight

    def declare_kernels(self, layer: Any, uses: KernelUses) -> None:
        """The target has declared them."""

    def apply(self, layer: Any, *inputs: Any, **options: Any) -> torch.Tensor:
        raise RuntimeError("vLLM did not hand the target's embedding and head to the drafter")

    embedding = apply


def _no_table() -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
