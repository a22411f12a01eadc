"""Phi-3.5, with Phi-4-mini's partial rotation. Its original context of 64 makes LongRoPE show in a short prompt."""

from tokenizers import AddedToken
from transformers import Phi3Config, Phi3ForCausalLM

from tests.support.building import save_random
from tests.support.tiny._pieces import sentence_pieces
from tests.support.tiny._small import SMALL, rope
from tests.support.vocabularies import copy_template

_FACTORS = {"short_factor": [1 + i / 64 for i in range(24)], "long_factor": [1 + 2.5 * i for i in range(24)]}
_SETTINGS = {"original_max_position_embeddings": 64, "partial_rotary_factor": 0.75, "sliding_window": 255}


def build(folder, **overrides):
    markers = [
        AddedToken("</s>", special=False, normalized=False, rstrip=True),
        AddedToken("<|endoftext|>", special=True, normalized=False),
        *(
            AddedToken(f"<|{name}|>", special=True, normalized=False, rstrip=True)
            for name in ("assistant", "end", "user")
        ),
    ]
    ids = sentence_pieces(folder, added=markers, spaces_after_markers=True, eos_token="<|endoftext|>")
    copy_template(folder, "microsoft-Phi-3.5-mini-instruct")
    stops = [ids["<|end|>"], ids["<|endoftext|>"]]
    settings = SMALL | rope(1e4, rope_type="longrope", **_FACTORS) | _SETTINGS
    config = Phi3Config(**settings | overrides, eos_token_id=stops[1], pad_token_id=None)
    save_random(Phi3ForCausalLM(config), folder, stops)
