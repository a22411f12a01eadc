"""Gemma 4, which keeps an image's aspect ratio and fits it to a budget of tokens."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_core.extensions import Config, Entry, Tensor, within
from gguf_vision.tower import CHANNELS, Composite, Tower

_IMAGE_TOKENS = 280
_POSITIONS = "v.position_embd.weight"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_AUDIO_TOKENS = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}


class Gemma4(Tower):
    composites: ClassVar = {"gemma4": Composite("Gemma4ForConditionalGeneration", "gemma4", "gemma4_text")}
    markers: ClassVar = {
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
        "image_token_id": "<|image|>",
        "video_token_id": "<|video|>",
    }

    @property
    def pooling(self) -> int:
        return self.projector.count("projector.scale_factor", 3)

    def vision_config(self) -> Config:
        (head_size,) = self.shape("v.blk.0.attn_q_norm.weight", 1)
        return {
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward_width,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.projector.count("attention.head_count"),
            "num_key_value_heads": self.shape("v.blk.0.attn_k.weight", 2)[0] // head_size,
            "head_dim": head_size,
            "rms_norm_eps": self.epsilon,
            "patch_size": self.patch_size,
            "pooling_kernel_size": self.pooling,
            "position_embedding_size": self.shape(_POSITIONS, 3)[1],
            "use_clipped_linears": self.projector.has_tensor("v.blk.0.attn_q.input_max"),
            "standardize": self.projector.has_tensor("v.std_scale"),
            "default_output_length": _IMAGE_TOKENS,
        }

    def text_changes(self, text: Config) -> Config:
        """Not in the file: an image's tokens see one another, except in E2B and E4B, with their per-layer inputs."""
        published = None if text.get("hidden_size_per_layer_input") else "vision"
        return {
            "use_bidirectional_attention": text.get("use_bidirectional_attention", published),
            "pad_token_id": 0,  # transformers looks it up in place of an image's tokens
        }

    def named_tokens(self) -> dict[str, str]:
        named = {key.removesuffix("_id"): token for key, token in self.markers.items()}
        return named | {name: token for name, token in _AUDIO_TOKENS.items() if token in self.tokens}

    def table(self) -> Iterator[Entry]:
        yield from within("", "model.vision_tower.", self._encoder(self.vision_config()))
        shape = (self.text_width, self.width)
        yield Tensor("mm.input_projection.weight", "model.embed_vision.embedding_projection.weight", shape)

    def _encoder(self, config: Config) -> Iterator[Entry]:
        width, patch, positions = self.width, self.patch_size, config["position_embedding_size"]
        shape = (width, CHANNELS, patch, patch)
        yield Tensor("v.patch_embd.weight", "patch_embedder.input_proj.weight", shape, values=_as_matrix)
        yield Tensor(_POSITIONS, "patch_embedder.position_embedding_table", (2, positions, width))
        for index in range(self.depth):
            yield from within(f"v.blk.{index}.", f"encoder.layers.{index}.", _block(config))
        if config["standardize"]:
            yield from (Tensor(f"v.{name}", name, (width,)) for name in ("std_bias", "std_scale"))

    def processor(self) -> Config:
        pixels = {"patch_size": self.patch_size, "pooling_kernel_size": self.pooling, **self.normalization()}
        pixels["do_normalize"] = any(pixels["image_mean"]) or set(pixels["image_std"]) != {1}
        return {
            "processor_class": "Gemma4Processor",
            "image_seq_length": _IMAGE_TOKENS,
            "image_processor": {"image_processor_type": "Gemma4ImageProcessor", **pixels},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor", **pixels},
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},  # the class insists on one
        }


def _block(config: Config) -> Iterator[Entry]:
    width, wide, head_size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size
    for gguf, module in _NORMS.items():
        yield Tensor(f"{gguf}.weight", f"{module}.weight", (width,))
    for part in "qk":
        yield Tensor(f"attn_{part}_norm.weight", f"self_attn.{part}_norm.weight", (head_size,))
    for gguf, module, shape in (
        ("attn_q", "self_attn.q_proj", (queries, width)),
        ("attn_k", "self_attn.k_proj", (keys, width)),
        ("attn_v", "self_attn.v_proj", (keys, width)),
        ("attn_out", "self_attn.o_proj", (width, queries)),
        ("ffn_gate", "mlp.gate_proj", (wide, width)),
        ("ffn_up", "mlp.up_proj", (wide, width)),
        ("ffn_down", "mlp.down_proj", (width, wide)),
    ):
        yield Tensor(f"{gguf}.weight", f"{module}.linear.weight", shape)
        for bound in _BOUNDS if config["use_clipped_linears"] else ():
            yield Tensor(f"{gguf}.{bound}", f"{module}.{bound}", (1,), values=_as_scalar)


def _as_matrix(convolution: Any) -> Any:
    """The file has a convolution, where the checkpoint multiplies a patch's pixels, each with its channels."""
    return convolution.permute(0, 2, 3, 1).flatten(1)


def _as_scalar(vector: Any) -> Any:
    return vector.squeeze(0)
