"""GLM-4.5 to 4.7, and the feed-forward layers that they share with DeepSeek."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import with_partial_rotation
from gguf_core.table import Config, Entry, Family, Parser, Tensor

MTP_COUNT = "num_nextn_predict_layers"
ROUTING_BIAS = "exp_probs_b.bias"
GLM_PARSERS = (
    Parser("reasoning", "glm45", "<arg_key>"),
    Parser("tool-call", "glm47", "<tool_call>{function-name}<arg_key>"),
    Parser("tool-call", "glm45", "<arg_key>"),
)


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "Glm4MoeForCausalLM", "glm4_moe") | feed_forward_config(model)
    return with_partial_rotation(model, config, 0.5) | {
        "attention_bias": decoder.has_attention_bias(model),
        "use_qk_norm": model.has_tensor("blk.0.attn_q_norm.weight"),
    }


def feed_forward_config(model: Hyperparameters, groups: tuple[int, int] = (1, 1)) -> Config:
    """`groups` are those of the experts and those that a token may use, for a file that does not say."""
    config = decoder.trunk_config(model, MTP_COUNT) | decoder.experts_config(model, "n_routed_experts")
    count = model.count("expert_group_count", 0, minimum=0) or groups[0]
    used = model.count("expert_group_used_count", 0, minimum=0) or min(groups[1], count)
    if config["n_routed_experts"] % count or used > count:
        raise model.refusal("expert_group_count", f"is {count}, which does not fit the experts or the {used} in use")
    return config | {
        "intermediate_size": model.count("feed_forward_length"),
        "first_k_dense_replace": model.count("leading_dense_block_count", 0, minimum=0),
        "n_shared_experts": model.count("expert_shared_count", minimum=0) or None,
        "n_group": count,
        "topk_group": used,
        "routed_scaling_factor": model.number("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": model.flag("expert_weights_norm", False),
    }


def build_table(config: Config) -> Iterator[Entry]:
    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norms(config, second="post_attention_norm")
        yield from decoder.attention(config, config["attention_bias"])
        if config["use_qk_norm"]:
            yield from decoder.query_key_norms(config)
        yield from feed_forward(config, index, routing_bias=True)

    yield from decoder.decoder(config, layer)
    yield from decoder.mtp_blocks(config, MTP_COUNT)


def feed_forward(config: Config, index: int, routing_bias: bool) -> Iterator[Entry]:
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    if index < config["first_k_dense_replace"]:
        yield from decoder.gated_mlp(hidden, config["intermediate_size"])
        return
    yield from decoder.routed_experts(hidden, width, experts)
    if routing_bias:
        yield Tensor(ROUTING_BIAS, "mlp.gate.e_score_correction_bias", (experts,))
    if shared := config["n_shared_experts"]:
        yield from decoder.gated_mlp(hidden, width * shared, suffix="_shexp", module="mlp.shared_experts")


FAMILIES = [Family("glm4moe", build_config, build_table, GLM_PARSERS)]
