"""Ministral 3, Devstral 2, and Mistral Small 3.1 and 3.2: Llama's tensors, with queries that may grow with position."""

from gguf_core.families import llama
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Family


def build_config(model: Hyperparameters) -> Config:
    beta = model.number("attention.temperature_scale", 0.0)
    names = ("Ministral3ForCausalLM", "ministral3") if beta else ("MistralForCausalLM", "mistral")
    config: Config = llama.shared_config(model, *names) | {"sliding_window": None}
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn" and "rope.scaling.yarn_log_multiplier" in model:
        rope |= {"mscale": 1.0, "mscale_all_dim": model.number("rope.scaling.yarn_log_multiplier")}
    if beta:
        length = model.count("rope.scaling.original_context_length", config["max_position_embeddings"])
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": length}
        # transformers reads the lines above, and vLLM only this.
        config["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": length}
    return config


FAMILIES = [Family("mistral3", build_config, llama.build_table, [llama.MISTRAL_PARSER])]
