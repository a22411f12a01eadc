"""The terms in which a family of projectors is described."""

import abc
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from gguf_core.extensions import Config, Entry, Hyperparameters, ModelFiles, layer_count, linear

CHANNELS = 3


class Composite(NamedTuple):
    """transformers' names for a text model with a tower."""

    architecture: str
    model_type: str
    text_type: str


class Tower(abc.ABC):
    """A projector beside a model. Each subclass is one value of `clip.projector_type`."""

    composites: ClassVar[Mapping[str, Composite]]
    """By the architecture of the model's file."""
    markers: ClassVar[Mapping[str, str]]
    """The tokens that the model's vocabulary must have, by the key of config.json that takes their id."""
    text_module: ClassVar[str] = "model.language_model"

    def __init__(self, model: ModelFiles, projector: ModelFiles) -> None:
        self.model, self.projector = Hyperparameters(model), Hyperparameters(projector, "clip.vision")
        self.architecture = model.architecture

    @abc.abstractmethod
    def vision_config(self) -> Config: ...

    @abc.abstractmethod
    def table(self) -> Iterable[Entry]:
        """Every tensor of the projector."""

    @abc.abstractmethod
    def processor(self) -> Config:
        """processor_config.json: what the file says, and the family's published defaults for the rest."""

    def config_changes(self) -> Config:
        """Further keys for the top of config.json."""
        return {}

    def text_changes(self, text: Config) -> Config:
        """What images change in the text model's config."""
        return {}

    def named_tokens(self) -> Mapping[str, str]:
        """The tokens that the processor asks the tokenizer for by name."""
        return {}

    def limits(self) -> str:
        """For the log: where our defaults are below the published ones, and how to lift them."""
        return ""

    def misfit(self) -> str | None:
        if self.architecture not in self.composites:
            return f"it is for {' or '.join(self.composites)}, not for {self.architecture}"
        if missing := [token for token in self.markers.values() if token not in self.tokens]:
            return f"the model's vocabulary lacks {missing[0]}"
        return None

    def config(self, text: Config) -> Config:
        """config.json, given the text model's."""
        composite = self.composites[self.architecture]
        # Left out, the ids would take transformers' defaults. The generation config has those that end a turn.
        unset = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        inner = unset | text | {"architectures": None, "model_type": composite.text_type} | self.text_changes(text)
        return {
            "architectures": [composite.architecture],
            "model_type": composite.model_type,
            "dtype": text.get("dtype") or text.get("torch_dtype"),
            "tie_word_embeddings": text["tie_word_embeddings"],
            "pad_token_id": None,
            "text_config": inner,
            "vision_config": self.vision_config(),
            **{key: self.tokens.index(token) for key, token in self.markers.items()},
            **self.config_changes(),
        }

    @property
    def tokens(self) -> list[str]:
        tokens = self.model.header.metadata.get("tokenizer.ggml.tokens")
        return tokens if isinstance(tokens, list) else []

    @property
    def text_width(self) -> int:
        return self.projector.count("projection_dim")

    @property
    def width(self) -> int:
        return self.projector.count("embedding_length")

    @property
    def depth(self) -> int:
        return layer_count(self.projector)

    @property
    def heads(self) -> int:
        return self.divisor("attention.head_count", self.width)

    @property
    def patch_size(self) -> int:
        return self.projector.count("patch_size")

    @property
    def epsilon(self) -> float:
        return self.projector.number("attention.layer_norm_epsilon", 1e-6)

    @property
    def feed_forward_width(self) -> int:
        """From a tensor, since the key is wrong for Qwen2-VL, and 0 in old files."""
        rows, columns = self.shape("v.blk.0.ffn_up.weight", 2)
        return rows if columns == self.width else columns

    def mlp(self, widening: str, narrowing: str) -> Iterator[Entry]:
        """A block's two feed-forward layers, by their modules. Old converters exchanged the names of their tensors."""
        is_exchanged = self.shape("v.blk.0.ffn_up.weight", 2)[1] != self.width
        up, down = ("ffn_down", "ffn_up") if is_exchanged else ("ffn_up", "ffn_down")
        yield from linear(up, f"mlp.{widening}", (self.feed_forward_width, self.width), bias=True)
        yield from linear(down, f"mlp.{narrowing}", (self.width, self.feed_forward_width), bias=True)

    def normalization(self) -> Config:
        def read(key: str, lowest: float) -> list[float]:
            def is_valid(values: Any) -> bool:
                is_triple = isinstance(values, list) and len(values) == CHANNELS
                return is_triple and all(type(value) in (int, float) and lowest < value < math.inf for value in values)

            return self.projector.get(key, None, is_valid, f"{CHANNELS} finite numbers above {lowest}")

        return {"image_mean": read("image_mean", -math.inf), "image_std": read("image_std", 0)}

    def divisor(self, key: str, of: int, default: int | None = None) -> int:
        if of % (count := self.projector.count(key, default)):
            raise self.projector.refusal(key, f"is {count}, which does not divide {of}")
        return count

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        tensor = self.projector.header.tensors.get(name)
        if tensor is None or len(tensor.shape) != dimensions:
            raise self.projector.tensor_refusal(name, f"has the shape {tensor.shape}" if tensor else "is missing")
        return tensor.shape
