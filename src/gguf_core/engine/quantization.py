"""The quantization config, which gives each layer its method. Importing it registers the format.

Workers import it when they unpickle the engine's config, so other models never pay for it.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import register_model_loader

from gguf_core.decoder import MIXTRAL_PROJECTIONS, PROJECTIONS
from gguf_core.engine.experts import GGUFExpertsMethod
from gguf_core.engine.joined import JoinedLinearMethod
from gguf_core.engine.linear import BorrowedTableMethod, GGUFEmbeddingMethod, GGUFLinearMethod
from gguf_core.engine.loader import GGUFLoader
from gguf_core.engine.names import FUSED_LAYERS, canonical
from gguf_core.engine.packed import config_mismatch
from gguf_core.plan import Weight, stays_packed
from gguf_core.snapshot import FORMAT_NAME, snapshot_plan


class GGUFConfig(QuantizationConfig):
    """`source` is the snapshot's `quantization_config`, which names the file."""

    def __init__(self, source: dict[str, Any]) -> None:
        super().__init__()
        self.source = source
        self.borrowed_tables: tuple[type, ...] = ()

    def borrowing(self, embedding: bool) -> "GGUFConfig":
        """The config for the tables of a drafter that is lent the target's head, and perhaps its embedding."""
        config = copy.copy(self)
        config.borrowed_tables = (VocabParallelEmbedding if embedding else ParallelLMHead,)  # a head is an embedding
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GGUFConfig":
        return cls(config)

    @classmethod
    def get_name(cls) -> Any:
        return FORMAT_NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """The weights by canonical name. vLLM builds an extension's drafter with its target's config."""
        plan = snapshot_plan(self.source)
        weights = {**plan.weights, **plan.draft_weights}
        saved = {w.entry.saved.checkpoint: w for w in weights.values() if w.entry.saved and w.parts}
        return {canonical(name): w for name, w in (saved | weights).items()}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "weights"}

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        name = canonical(prefix)
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, name)
        if isinstance(layer, self.borrowed_tables):
            return BorrowedTableMethod()
        if isinstance(layer, VocabParallelEmbedding):
            return self._embedding_method(layer, name)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, name)
        return None

    def _linear_method(self, layer: Any, name: str) -> Any:
        modules = [name]
        if f"{name}.weight" not in self.weights:
            last = name.rpartition(".")[2]
            # The Transformers back end announces the layers that it fuses in this mapping.
            stacked = FUSED_LAYERS.get(last) or self.packed_modules_mapping.get(last, [last])
            modules = [name.removesuffix(last) + part for part in stacked]
            if last == "qkv_proj" and f"{modules[2]}.weight" not in self.weights:
                modules[2] = modules[1]  # in Gemma 4's global layers, one projection makes the keys and the values
        if (biases := self._find(modules, "bias")) and not layer.has_bias:
            # vLLM would drop it without a word.
            raise config_mismatch(biases[0], f"it has no place for {biases[0].entry.gguf!r}")
        weights = self._find(modules, "weight")
        if weights and len(parts := weights[0].parts) > 1:
            return JoinedLinearMethod(parts) if stays_packed(parts) else UnquantizedLinearMethod()
        return GGUFLinearMethod(weights) if stays_packed(weights) else UnquantizedLinearMethod()

    def _embedding_method(self, layer: Any, name: str) -> Any:
        tied = "lm_head.weight" not in self.weights
        if isinstance(layer, ParallelLMHead):
            name = "embed_tokens" if tied else "lm_head"
        name = name or "embed_tokens"  # several models give their embedding no prefix
        weights = self._find([name], "weight")
        if not stays_packed(weights):
            return None
        return GGUFEmbeddingMethod(weights[0], tied=tied and name == "embed_tokens")

    def _experts_method(self, layer: Any, name: str) -> Any:
        projections = MIXTRAL_PROJECTIONS if f"{name}.w1.weight" in self.weights else PROJECTIONS
        modules = [f"{name}.{projection}" for projection in projections]
        matrices, biases = self._find(modules, "weight"), self._find(modules, "bias")
        return GGUFExpertsMethod(layer.moe_config, matrices, biases) if stays_packed(matrices) else None

    def _find(self, modules: Sequence[str], kind: str) -> list[Weight]:
        """The weights or the biases of all these modules, or none."""
        names = [f"{module}.{kind}" for module in modules]
        return [self.weights[name] for name in names] if self.weights.keys() >= set(names) else []


register_quantization_config(FORMAT_NAME)(GGUFConfig)
register_model_loader(FORMAT_NAME)(GGUFLoader)
