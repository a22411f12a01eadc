"""Gemma 4, dense and mixture of experts. Its norms are stored unchanged, and its two kinds of layer differ in size."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.families import gemma
from gguf_core.families.gemma import FULL, SLIDING
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import FREQUENCY_DIVISORS
from gguf_core.table import Config, Entry, Family, Parser, Tensor, Unused

_PER_LAYER_EMBEDDING = "per_layer_token_embd.weight"
_UNROTATED = 1e20  # the converter stills a pair of channels by dividing its frequency by 1e30


def build_config(model: Hyperparameters) -> Config:
    layers = decoder.layer_count(model)
    types = gemma.layer_types(model, period=6)
    if types[-1] != FULL:
        raise model.refusal("attention.sliding_window_pattern", "does not end in a global layer")
    shared = model.count("attention.shared_kv_layers", 0, minimum=0)
    if set(types[: max(layers - shared, 0)]) != set(types):
        raise model.refusal("attention.shared_kv_layers", f"is {shared}, which leaves some layers no keys to share")
    first_global = f"blk.{types.index(FULL)}"
    keys_are_values = not model.has_tensor(f"{first_global}.attn_v.weight", f"{first_global}.attn_qkv.weight")

    heads = decoder.per_layer(model, "attention.head_count_kv")
    local_heads = heads[types.index(SLIDING)] if SLIDING in types else heads[-1]
    global_heads = heads[-1] if keys_are_values else local_heads
    if heads != [global_heads if kind == FULL else local_heads for kind in types]:
        raise model.refusal("attention.head_count_kv", "varies between layers in a way that vLLM cannot follow")
    config = gemma.shared_config(model, "Gemma4ForCausalLM", "gemma4_text", local_heads)
    global_size, local_size = config["head_dim"], model.count("attention.key_length_swa")
    if model.count("rope.dimension_count_swa", local_size) != local_size:
        raise model.refusal("rope.dimension_count_swa", f"is not the head size, {local_size}")
    config |= {
        "layer_types": types,
        "sliding_window": model.count("attention.sliding_window"),
        "head_dim": local_size,
        "global_head_dim": global_size,
        "num_global_key_value_heads": global_heads,
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": shared,
        "rope_parameters": gemma.rope_by_layer_type(model, _global_rope(model, config["rope_parameters"], global_size)),
        "hidden_size_per_layer_input": model.count("embedding_length_per_layer_input", 0, minimum=0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    return config | _feed_forward_config(model, layers, shared)


def _feed_forward_config(model: Hyperparameters, layers: int, shared: int) -> Config:
    widths = decoder.per_layer(model, "feed_forward_length")
    doubled = widths[-1] != widths[0]
    if widths != [widths[0]] * (layers - shared) + [widths[0] * (1 + doubled)] * shared:
        raise model.refusal("feed_forward_length", "varies between layers in a way that vLLM cannot follow")
    config: Config = {"intermediate_size": widths[0], "use_double_wide_mlp": doubled}
    if model.count("expert_count", 0, minimum=0):
        config |= decoder.experts_config(model) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _global_rope(model: Hyperparameters, parameters: Config, head_size: int) -> Config:
    """Global layers rotate only their fastest channels. The file says how many by a divisor for each frequency."""
    if parameters["rope_type"] != "default":
        raise model.refusal("rope.scaling.factor", "asks for a scaling that Gemma 4 does not have")
    divisors = model.floats(FREQUENCY_DIVISORS, head_size // 2)
    rotated = divisors.count(1)
    if not rotated or not all(divisor > _UNROTATED for divisor in divisors[rotated:]):
        raise model.tensor_refusal(FREQUENCY_DIVISORS, "is missing, or is not Gemma 4's partial rotation")
    return parameters | {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}


def build_table(config: Config) -> Iterator[Entry]:
    yield from decoder.decoder(config, lambda index: _layer(config, index))
    yield Unused(FREQUENCY_DIVISORS)  # already in the config
    if width := config["hidden_size_per_layer_input"]:
        total, hidden = width * config["num_hidden_layers"], config["hidden_size"]
        yield Tensor(_PER_LAYER_EMBEDDING, "model.embed_tokens_per_layer.weight", (config["vocab_size"], total))
        yield Tensor("per_layer_model_proj.weight", "model.per_layer_model_projection.weight", (total, hidden))
        yield decoder.norm("per_layer_proj_norm", "model.per_layer_projection_norm", width)


def _layer(config: Config, index: int) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    shares_keys = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    is_doubled = shares_keys and config["use_double_wide_mlp"]
    yield from gemma.layer_norms(config)
    yield from _attention(config, config["layer_types"][index], shares_keys)
    yield from decoder.gated_mlp(hidden, config["intermediate_size"] * (1 + is_doubled))
    if experts := config.get("num_experts"):
        yield from _experts(hidden, config["moe_intermediate_size"], experts)
    if width := config["hidden_size_per_layer_input"]:
        yield Tensor("inp_gate.weight", "per_layer_input_gate.weight", (width, hidden))
        yield Tensor("proj.weight", "per_layer_projection.weight", (hidden, width))
        yield decoder.norm("post_norm", "post_per_layer_input_norm", hidden)
    yield Tensor("layer_output_scale.weight", "layer_scalar", (1,))


def _attention(config: Config, layer_type: str, shares_keys: bool) -> Iterator[Entry]:
    absent = {"attn_k", "attn_v", "attn_k_norm"} if shares_keys else set()
    if layer_type == FULL:
        sizes = {"head_dim": config["global_head_dim"], "num_key_value_heads": config["num_global_key_value_heads"]}
        config = config | sizes
        if config["attention_k_eq_v"]:
            absent.add("attn_v")
    for entry in (*decoder.query_key_norms(config), *decoder.attention(config)):
        name = entry.gguf.removesuffix(".weight")
        if name in absent and shares_keys:
            yield Unused(entry.gguf)  # the first checkpoints kept these, and never read them
        elif name not in absent and not (absent and name == "attn_qkv"):
            yield entry


def _experts(hidden: int, width: int, experts: int) -> Iterator[Entry]:
    yield Tensor("ffn_gate_inp.weight", "router.proj.weight", (experts, hidden), dense=True)
    yield Tensor("ffn_gate_inp.scale", "router.scale", (hidden,))
    # In an NVFP4 file this also holds the scale of each expert's down projection, which comes to the same.
    yield Tensor("ffn_down_exps.scale", "router.per_expert_scale", (experts,))
    yield from decoder.stacked_experts(hidden, width, experts, module="experts")
    yield decoder.norm("post_ffw_norm_1", "post_feedforward_layernorm_1", hidden)
    yield decoder.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2", hidden)
    yield decoder.norm("post_ffw_norm_2", "post_feedforward_layernorm_2", hidden)


_PARSERS = (Parser("reasoning", "gemma4", "<|channel>"), Parser("tool-call", "gemma4", "<|tool_call>"))
FAMILIES = [Family("gemma4", build_config, build_table, _PARSERS)]
