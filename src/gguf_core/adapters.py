"""LoRA adapters: which of a model's weights they can adapt, and how llama.cpp's files hold them."""

from collections.abc import Iterator
from dataclasses import dataclass

from gguf_core.errors import refusal
from gguf_core.header import Header
from gguf_core.plan import Plan, Weight, plan_weights
from gguf_core.table import Tensor

EMBEDDING = "embed_tokens"
MERGE_IT = "Merge the adapter into the model, as llama-export-lora does, and serve the result"


@dataclass(frozen=True)
class Factors:
    """One module gets `scale * b @ a` added. Of the embedding, the file holds `a` transposed."""

    module: str
    a: Weight
    b: Weight
    scale: float


def dense_targets(plan: Plan) -> list[str]:
    """The last names of the decoder's linear layers, without routers and routed experts."""
    matrices = (weight.entry for weight in plan.weights.values() if _is_linear(weight))
    layers = (entry for entry in matrices if entry.gguf.startswith("blk.") and ".ffn_gate_inp." not in entry.gguf)
    return sorted({(entry.saved or entry).checkpoint.split(".")[-2] for entry in layers})


def plan_adapter(adapter: Header, architecture: str, plan: Plan) -> list[Factors]:
    """Match an adapter's tensors with the model's. The converter reorders them as it does the model's own."""
    _require_plain_lora(adapter, architecture)
    if stacked := [name for name, tensor in adapter.tensors.items() if len(tensor.shape) > 2]:
        raise refusal(adapter.path, f"the tensor {stacked[0]!r} adapts routed experts", MERGE_IT)
    adapted = [w.entry for w in plan.weights.values() if _is_linear(w) and f"{w.entry.gguf}.lora_b" in adapter.tensors]
    if parts := [e for e in adapted if e.saved and e.saved.checkpoint != e.checkpoint]:
        raise refusal(
            adapter.path, f"it adapts {parts[0].gguf!r}, which is only a part of one of vLLM's layers", MERGE_IT
        )
    ranks = {entry: adapter.tensors[f"{entry.gguf}.lora_b"].shape[-1] for entry in adapted}
    weights = plan_weights(adapter, (tensor for entry, rank in ranks.items() for tensor in _factors(entry, rank)))
    alpha = adapter.metadata.get("adapter.lora.alpha", 0)
    if type(alpha) not in (int, float):
        raise refusal(adapter.path, f"the key adapter.lora.alpha is {alpha!r:.60}", "Convert the adapter again")
    return [
        Factors(
            entry.checkpoint.removesuffix(".weight"),
            weights[f"{entry.checkpoint}.a"],
            weights[f"{entry.checkpoint}.b"],
            scale=alpha / rank if alpha else 1.0,  # as in llama.cpp
        )
        for entry, rank in ranks.items()
    ]


def _is_linear(weight: Weight) -> bool:
    entry = weight.entry
    return len(entry.shape) == 2 and ".weight" in entry.gguf and entry.values is None


def _factors(entry: Tensor, rank: int) -> Iterator[Tensor]:
    (rows, columns), gguf, checkpoint = entry.shape, entry.gguf, entry.checkpoint
    if checkpoint.endswith(f"{EMBEDDING}.weight"):
        yield Tensor(f"{gguf}.lora_a", f"{checkpoint}.a", (rows, rank))
        yield Tensor(f"{gguf}.lora_b", f"{checkpoint}.b", (columns, rank))
    else:
        yield Tensor(f"{gguf}.lora_a", f"{checkpoint}.a", (rank, columns), columns=entry.columns)
        yield Tensor(f"{gguf}.lora_b", f"{checkpoint}.b", (rows, rank), rows=entry.rows)


def _require_plain_lora(adapter: Header, architecture: str) -> None:
    metadata = adapter.metadata
    if (own := metadata.get("general.architecture")) != architecture:
        cause = f"this adapts the architecture {own!r:.60}, but the model is {architecture!r}"
        raise refusal(adapter.path, cause, "Serve the model that it was trained on")
    if (kind := metadata.get("adapter.type")) != "lora":
        raise refusal(adapter.path, f"the adapter's type is {kind!r:.60}, not 'lora'", "Use a LoRA adapter")
    if "adapter.alora.invocation_tokens" in metadata:
        raise refusal(adapter.path, "vLLM does not support an activated LoRA", "Use an ordinary LoRA adapter")
    if not adapter.tensors:
        raise refusal(adapter.path, "the adapter has no tensors", "Convert the adapter again")
