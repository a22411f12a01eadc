"""The config values and tensors that most decoders share. Families are put together from these."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import rope_parameters
from gguf_core.table import Config, Entry, Fused, RowOrder, Saved, Tensor, Transform, Unused, within

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
_MAX_LAYERS = 2048  # bounds the table that a damaged count can ask for


def layer_count(model: Hyperparameters) -> int:
    if (layers := model.count("block_count")) > _MAX_LAYERS:
        raise model.refusal("block_count", f"is {layers}, more than {_MAX_LAYERS}")
    return layers


def per_layer(model: Hyperparameters, key: str, minimum: int = 1) -> list[int]:
    """A count that the file gives once for all layers, or for each."""
    layers = layer_count(model)

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * layers

    def is_valid(value: Any) -> bool:
        return len(as_list(value)) == layers and all(type(n) is int and n >= minimum for n in as_list(value))

    return as_list(model.get(key, None, is_valid, f"one whole number of at least {minimum}, or a list of {layers}"))


def draft_blocks(model: Hyperparameters) -> range:
    """The indices of the MTP blocks. The range starts at the number of the model's layers, even if it is empty."""
    blocks = layer_count(model)
    if (count := model.count("nextn_predict_layers", 0, minimum=0)) >= blocks:
        raise model.refusal("nextn_predict_layers", f"is {count}, which leaves none of the {blocks} blocks")
    return range(blocks - count, blocks)


def trunk_config(model: Hyperparameters, count_key: str) -> Config:
    """The file counts its MTP blocks among its layers. The checkpoint has them under `count_key`."""
    blocks = draft_blocks(model)
    return {"num_hidden_layers": blocks.start, count_key: len(blocks)}


def decoder_config(
    model: Hyperparameters, architecture: str, model_type: str, kv_heads: int | None = None, rms: bool = True
) -> Config:
    """Everything but the feed-forward sizes, whose keys differ between dense and MoE models.

    `kv_heads` stands in for the file's count, where that is a list. Without `rms`, the norms are LayerNorms.
    """
    if not model.has_tensor(EMBEDDING):
        raise model.tensor_refusal(EMBEDDING, "is missing")
    hidden, heads = model.count("embedding_length"), model.count("attention.head_count")
    epsilon, epsilon_key = (
        ("rms_norm_eps", "layer_norm_rms_epsilon") if rms else ("layer_norm_eps", "layer_norm_epsilon")
    )
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": model.header.tensors[EMBEDDING].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": layer_count(model),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or model.count("attention.head_count_kv", heads),
        "head_dim": model.count("attention.key_length", hidden // heads),
        "max_position_embeddings": model.count("context_length"),
        epsilon: model.number(f"attention.{epsilon_key}"),
        "rope_parameters": rope_parameters(model),
        "hidden_act": "silu",
        "tie_word_embeddings": not model.has_tensor(HEAD),
    }


def expert_counts(model: Hyperparameters, count_key: str) -> Config:
    experts, used = model.count("expert_count"), model.count("expert_used_count")
    if used > experts:
        raise model.refusal("expert_used_count", f"is {used}, more than the {experts} experts")
    return {count_key: experts, "num_experts_per_tok": used}


def experts_config(model: Hyperparameters, count_key: str = "num_experts") -> Config:
    return {"moe_intermediate_size": model.count("expert_feed_forward_length")} | expert_counts(model, count_key)


def has_attention_bias(model: Hyperparameters) -> bool:
    return model.has_tensor("blk.0.attn_q.bias", "blk.0.attn_qkv.bias")


def decoder(config: Config, layer: Callable[[int], Iterable[Entry]], norms: Transform | None = None) -> Iterator[Entry]:
    """The embedding, the final norm, the head, and the entries of `layer(index)` for each layer."""
    table_shape = (config["vocab_size"], config["hidden_size"])
    yield Tensor(EMBEDDING, "model.embed_tokens.weight", table_shape)
    for index in range(config["num_hidden_layers"]):
        yield from within(f"blk.{index}.", f"model.layers.{index}.", layer(index))
    yield norm("output_norm", "model.norm", config["hidden_size"], norms)
    if not config["tie_word_embeddings"]:
        yield Tensor(HEAD, "lm_head.weight", table_shape)


def mtp_blocks(config: Config, count_key: str) -> Iterator[Entry]:
    """The model itself does not need the blocks that follow its layers."""
    first = config["num_hidden_layers"]
    return (Unused(f"blk.{first + index}.") for index in range(config.get(count_key, 0)))


def saved_as(entries: Iterable[Entry], parts: Mapping[Saved, str]) -> Iterator[Entry]:
    """Mark the parts of saved tensors. `parts` gives their names in the file, with spaces between them."""
    owners = {name: saved for saved, names in parts.items() for name in names.split()}
    for entry in entries:
        yield replace(entry, saved=owners[entry.gguf]) if isinstance(entry, Tensor) and entry.gguf in owners else entry


def sliced(gguf: str, checkpoint: str, rows: Mapping[str, int], columns: int) -> Iterator[Entry]:
    """A matrix of the file as several parts, given the name and the number of rows of each."""
    yield from (Tensor(f"{gguf}[{part}]", f"{checkpoint}[{part}]", (size, columns)) for part, size in rows.items())
    yield Fused(gguf, tuple(f"{gguf}[{part}]" for part in rows))


def norm(gguf: str, checkpoint: str, size: int, values: Transform | None = None) -> Tensor:
    return Tensor(f"{gguf}.weight", f"{checkpoint}.weight", (size,), values=values)


def layer_norm(gguf: str, checkpoint: str, size: int, bias: bool = True) -> Iterator[Entry]:
    yield norm(gguf, checkpoint, size)
    if bias:
        yield Tensor(f"{gguf}.bias", f"{checkpoint}.bias", (size,))


def linear(
    gguf: str, checkpoint: str, shape: tuple[int, ...], bias: bool, rows: RowOrder | None = None
) -> Iterator[Entry]:
    yield Tensor(f"{gguf}.weight", f"{checkpoint}.weight", shape, rows)
    if bias:
        yield Tensor(f"{gguf}.bias", f"{checkpoint}.bias", shape[:-1], rows)


def fused(gguf: str, parts: tuple[str, ...], bias: bool) -> Iterator[Entry]:
    for kind in ("weight", "bias") if bias else ("weight",):
        yield Fused(f"{gguf}.{kind}", tuple(f"{part}.{kind}" for part in parts))


def layer_norms(config: Config, second: str = "ffn_norm") -> Iterator[Entry]:
    yield norm("attn_norm", "input_layernorm", config["hidden_size"])
    yield norm(second, "post_attention_layernorm", config["hidden_size"])


def query_key_norms(config: Config, values: Transform | None = None) -> Iterator[Entry]:
    yield norm("attn_q_norm", "self_attn.q_norm", config["head_dim"], values)
    yield norm("attn_k_norm", "self_attn.k_norm", config["head_dim"], values)


def attention(
    config: Config, bias: bool = False, output_bias: bool = False, rotary: RowOrder | None = None, gated: bool = False
) -> Iterator[Entry]:
    """`gated` says that the rows of each query head are followed by those of its output gate."""
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    yield from linear("attn_q", "self_attn.q_proj", (queries * (1 + gated), hidden), bias, rotary)
    yield from linear("attn_k", "self_attn.k_proj", (keys, hidden), bias, rotary)
    yield from linear("attn_v", "self_attn.v_proj", (keys, hidden), bias)
    yield from fused("attn_qkv", ("attn_q", "attn_k", "attn_v"), bias)
    yield from linear("attn_output", "self_attn.o_proj", (hidden, queries), output_bias)


def gated_mlp(
    hidden: int,
    width: int,
    bias: bool = False,
    suffix: str = "",
    module: str = "mlp",
    stack: tuple[int, ...] = (),
    projections: tuple[str, str, str] = PROJECTIONS,
) -> Iterator[Entry]:
    gate, up, down = (f"{module}.{projection}" for projection in projections)
    yield from linear(f"ffn_gate{suffix}", gate, (*stack, width, hidden), bias)
    yield from linear(f"ffn_up{suffix}", up, (*stack, width, hidden), bias)
    yield from linear(f"ffn_down{suffix}", down, (*stack, hidden, width), bias)


def router(hidden: int, experts: int, module: str = "mlp.gate") -> Tensor:
    return Tensor("ffn_gate_inp.weight", f"{module}.weight", (experts, hidden), dense=True)


def gated_shared_expert(hidden: int, width: int) -> Iterator[Entry]:
    yield from gated_mlp(hidden, width, suffix="_shexp", module="mlp.shared_expert")
    yield Tensor("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (1, hidden), dense=True)


def routed_experts(hidden: int, width: int, experts: int, bias: bool = False) -> Iterator[Entry]:
    yield router(hidden, experts)
    yield from stacked_experts(hidden, width, experts, bias)


def stacked_experts(
    hidden: int,
    width: int,
    experts: int,
    bias: bool = False,
    module: str = "mlp.experts",
    projections: tuple[str, str, str] = PROJECTIONS,
) -> Iterator[Entry]:
    yield from gated_mlp(hidden, width, bias, "_exps", module, (experts,), projections)
    yield from fused("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), bias)
