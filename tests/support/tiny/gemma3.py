"""Gemma 3. Only every sixth layer is global and has its rope scaled, so there are six."""

from transformers import Gemma3ForCausalLM, Gemma3TextConfig

from tests.support.tiny._gemma import GEMMA_SHAPE, TURN_MARKERS, gemma_tokenizer, save_gemma


def build(folder, **overrides):
    # As in the published models, the embedding has more rows than there are tokens.
    ids = gemma_tokenizer(folder, TURN_MARKERS, "google-gemma-2-2b-it", size=1000)
    settings = {
        "num_hidden_layers": 6,
        "intermediate_size": 256,
        "query_pre_attn_scalar": 128,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
    }
    config = Gemma3TextConfig(**GEMMA_SHAPE | settings | overrides)
    save_gemma(Gemma3ForCausalLM(config), folder, [ids["<eos>"], ids["<end_of_turn>"]])
