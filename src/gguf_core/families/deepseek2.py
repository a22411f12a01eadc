"""DeepSeek V2 to V3.1 and R1, Kimi K2 and GLM-4.7-Flash: keys and values come from one latent vector a token."""

from collections.abc import Iterator
from typing import Any

from gguf_core import decoder
from gguf_core.families import glm4moe
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Parser, Saved, Tensor, within
from gguf_core.transforms import joined

_SOFTMAX, _SIGMOID = 1, 2
# Files from before October 2025 lack the experts' groups. These are the published ones, by layers and experts.
_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def build_config(model: Hyperparameters) -> Config:
    if model.number("attention.temperature_scale", 0.0):
        raise model.refusal("attention.temperature_scale", "is set, as in Mistral Large 3, which is not supported")
    has_bias = model.has_tensor(*(f"blk.{i}.{glm4moe.ROUTING_BIAS}" for i in range(decoder.layer_count(model))))
    gating = model.count("expert_gating_func", 0, minimum=0) or (_SIGMOID if has_bias else _SOFTMAX)
    if gating not in (_SOFTMAX, _SIGMOID):
        raise model.refusal("expert_gating_func", f"is {gating}, neither softmax nor sigmoid")
    names = ("DeepseekV3ForCausalLM", "deepseek_v3") if has_bias else ("DeepseekV2ForCausalLM", "deepseek_v2")
    if has_bias and model.header.metadata.get("tokenizer.ggml.pre") == "glm4":
        names = ("Glm4MoeLiteForCausalLM", "glm4_moe_lite")

    config = decoder.decoder_config(model, *names, kv_heads=model.count("attention.head_count"))
    layers = decoder.draft_blocks(model).start
    groups = _GROUPS.get((layers, model.count("expert_count")), (1, 1))
    config |= glm4moe.feed_forward_config(model, groups) | _attention_config(model)
    if config["rope_parameters"]["rope_type"] == "yarn":
        # The file has a tenth of the second. Every published model has the two equal, or neither.
        scale = round(10 * model.number("rope.scaling.yarn_log_multiplier", 0.0), 6)
        config["rope_parameters"] |= {"mscale": scale, "mscale_all_dim": scale} if scale else {}
    return config | {
        "scoring_func": "sigmoid" if gating == _SIGMOID else "softmax",
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy" if config["n_group"] > 1 else "greedy",
    }


def _attention_config(model: Hyperparameters) -> Config:
    suffix = "_mla" if "attention.key_length_mla" in model else ""  # in older files the plain keys hold these sizes
    keys, rotated = model.count(f"attention.key_length{suffix}"), model.count("rope.dimension_count")
    if rotated >= keys:
        raise model.refusal("rope.dimension_count", f"is {rotated}, not less than the head size, {keys}")
    return {
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys - rotated,
        "v_head_dim": model.count(f"attention.value_length{suffix}"),
        "q_lora_rank": model.count("attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": model.count("attention.kv_lora_rank"),
    }


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config)
        yield from within("", "self_attn.", _latent_attention(config))
        yield from glm4moe.feed_forward(config, index, routing_bias=config["topk_method"] == "noaux_tc")

    yield from decoder.decoder(config, layer)
    yield from decoder.mtp_blocks(config, glm4moe.MTP_COUNT)


def _latent_attention(config: Config) -> Iterator[Entry]:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotated, values = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if query_rank := config["q_lora_rank"]:
        yield Tensor("attn_q_a.weight", "q_a_proj.weight", (query_rank, hidden))
        yield decoder.norm("attn_q_a_norm", "q_a_layernorm", query_rank)
        yield Tensor("attn_q_b.weight", "q_b_proj.weight", (heads * (plain + rotated), query_rank))
    else:
        yield Tensor("attn_q.weight", "q_proj.weight", (heads * (plain + rotated), hidden))
    yield Tensor("attn_kv_a_mqa.weight", "kv_a_proj_with_mqa.weight", (rank + rotated, hidden))
    yield decoder.norm("attn_kv_a_norm", "kv_a_layernorm", rank)
    # vLLM multiplies this matrix into queries and outputs itself, head by head.
    saved, halves = Saved("kv_b_proj.weight", _keys_then_values), ("attn_k_b.weight", "attn_v_b.weight")
    yield Tensor(halves[0], "k_b_proj.weight", (heads, rank, plain), dense=True, saved=saved)
    yield Tensor(halves[1], "v_b_proj.weight", (heads, values, rank), dense=True, saved=saved)
    yield Tensor("attn_kv_b.weight", saved.checkpoint, (heads * (plain + values), rank), dense=True, replaces=halves)
    yield Tensor("attn_output.weight", "o_proj.weight", (hidden, heads * values))


def _keys_then_values(keys: Any, values: Any) -> Any:
    return joined(keys.float().mT, values, axis=1).flatten(0, 1)


_PARSERS = (
    *glm4moe.GLM_PARSERS,
    Parser("reasoning", "kimi_k2", "<think>{{rc}}"),
    Parser("tool-call", "kimi_k2", "<|tool_calls_section_begin|>"),
    Parser("reasoning", "deepseek_v3", "thinking is defined"),
    Parser("reasoning", "deepseek_r1", "<｜Assistant｜><think>"),
    Parser("tool-call", "deepseek_v3", "```json"),
    Parser("tool-call", "deepseek_v31", "<｜tool▁calls▁begin｜>"),
)
FAMILIES = [Family("deepseek2", build_config, build_table, _PARSERS)]
