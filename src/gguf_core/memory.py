"""An estimate, from the header alone, of what fits on a card."""

import bisect
import math

from gguf_core.header import Header
from gguf_core.plan import Plan
from gguf_core.table import Config

GIB = 1 << 30
WORKING_MEMORY = 3 * GIB  # a guess at the CUDA context, activations and graphs of one rank
_UTILIZATION = 0.92  # vLLM's default
_BATCHED_TOKENS = 2048  # a sliding layer holds one step's tokens beside its window
_KEY_AND_VALUE_BYTES = 4


def fitting_context(plan: Plan, state_bytes: int, card_bytes: float, tower_bytes: int = 0) -> int:
    """The longest single sequence that has room beside the weights, up to the model's own limit."""
    weight_bytes = sum({weight.source.name: weight.source.nbytes for weight in plan.weights.values()}.values())
    room = card_bytes * _UTILIZATION - WORKING_MEMORY - weight_bytes - tower_bytes - state_bytes
    lengths = range(1, min(plan.config["max_position_embeddings"], 1 << 32) + 1)
    return bisect.bisect_right(lengths, room, key=lambda tokens: cache_bytes(plan.config, tokens))


def dense_bytes(files: Header) -> int:
    """The tensors in 16 bits, which is how a projector is held."""
    return sum(2 * math.prod(tensor.shape) for tensor in files.tensors.values())


def cache_bytes(config: Config, tokens: int) -> int:
    """The 16-bit KV cache of one sequence."""
    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    kinds = kinds[: len(kinds) - config.get("num_kv_shared_layers", 0)]
    if rank := config.get("kv_lora_rank"):  # one latent vector stands for all keys and values
        return int(len(kinds) * (rank + config["qk_rope_head_dim"]) * tokens * _KEY_AND_VALUE_BYTES // 2)
    heads, size = config["num_key_value_heads"], config["head_dim"]
    window = config.get("sliding_window") or config.get("attention_chunk_size") or 0
    full = (config.get("num_global_key_value_heads") or heads) * (config.get("global_head_dim") or size) * tokens
    sliding = heads * size * min(tokens, window + _BATCHED_TOKENS)
    local = kinds.count("sliding_attention") + kinds.count("chunked_attention")
    values: int = kinds.count("full_attention") * full + local * sliding
    return values * _KEY_AND_VALUE_BYTES
