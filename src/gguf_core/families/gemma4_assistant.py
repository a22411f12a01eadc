"""Gemma 4's drafter: a few narrow Gemma 4 layers that read their target's keys, values and last state."""

from collections.abc import Iterator
from dataclasses import replace

from gguf_core import decoder
from gguf_core.families import gemma4
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Tensor, Unused

ARCHITECTURE = "gemma4-assistant"


def build_config(model: Hyperparameters) -> Config:
    # Every layer shares keys, which a model by itself could not.
    metadata = {**model.header.metadata, f"{ARCHITECTURE}.attention.shared_kv_layers": 0}
    text = gemma4.build_config(Hyperparameters(replace(model.header, metadata=metadata)))
    text |= {"architectures": None, "num_kv_shared_layers": decoder.layer_count(model), "vocab_size_per_layer_input": 0}
    return {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "dtype": text["dtype"],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "backbone_hidden_size": model.count("embedding_length_out"),
        "use_ordered_embeddings": False,  # the converter drops the clusters that spare E2B and E4B most of the head
        "text_config": text,
    }


def build_table(config: Config) -> Iterator[Entry]:
    hidden, target = config["text_config"]["hidden_size"], config["backbone_hidden_size"]
    yield from gemma4.build_table(config["text_config"])
    yield Tensor("nextn.pre_projection.weight", "pre_projection.weight", (hidden, 2 * target))
    yield Tensor("nextn.post_projection.weight", "post_projection.weight", (target, hidden))
    yield from map(Unused, ("masked_embd_centroids.weight", "masked_embd_ordering"))  # the first files kept them


FAMILIES = [Family(ARCHITECTURE, build_config, build_table, drafts_for="gemma4")]
