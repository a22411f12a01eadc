"""StableLM 3B and StableLM 2: LayerNorm and partial rotation. The 12B runs attention and feed-forward side by side."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.rope import with_partial_rotation
from gguf_core.table import Config, Entry, Family, Fused, Tensor
from gguf_core.transforms import flattened


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "StableLmForCausalLM", "stablelm", rms=False)
    return with_partial_rotation(model, config, 0.25) | {
        "intermediate_size": model.count("feed_forward_length"),
        "use_qkv_bias": decoder.has_attention_bias(model),
        "qk_layernorm": model.has_tensor("blk.0.attn_q_norm.weight"),
        # The file's key of this name is true also where the checkpoint said nothing.
        "use_parallel_residual": not model.has_tensor("blk.0.ffn_norm.weight"),
    }


def build_table(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]

    def layer(index: int) -> Iterator[Entry]:
        yield from decoder.layer_norm("attn_norm", "input_layernorm", hidden)
        if not config["use_parallel_residual"]:
            yield from decoder.layer_norm("ffn_norm", "post_attention_layernorm", hidden)
        if config["qk_layernorm"]:
            yield from _head_norms("q", config["num_attention_heads"], config["head_dim"])
            yield from _head_norms("k", config["num_key_value_heads"], config["head_dim"])
        yield from decoder.attention(config, config["use_qkv_bias"])
        yield from decoder.gated_mlp(hidden, config["intermediate_size"])

    yield from decoder.decoder(config, layer)
    yield Tensor("output_norm.bias", "model.norm.bias", (hidden,))


def _head_norms(kind: str, heads: int, size: int) -> Iterator[Entry]:
    """The checkpoint has a norm for each head, and the file a row."""
    gguf = f"attn_{kind}_norm.weight"
    for head in range(heads):
        yield Tensor(f"{gguf}[{head}]", f"self_attn.{kind}_layernorm.norms.{head}.weight", (1, size), values=flattened)
    yield Fused(gguf, tuple(f"{gguf}[{head}]" for head in range(heads)))


FAMILIES = [Family("stablelm", build_config, build_table)]
