"""Ministral 3, with Tekken. Its original context of 64 makes YaRN and the growing queries show in a short prompt."""

from transformers import Ministral3Config, Ministral3ForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import SMALL, rope
from tests.support.vocabularies import byte_level

_MARKERS = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CALLS]", "<pad>")
_LENGTH = {"original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def build(folder, **overrides):
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    ids = byte_level(folder, "tekken", _MARKERS, template="mistralai-Ministral-3-14B-Reasoning-2512", **named)
    settings = SMALL | rope(1e6, **_YARN, **_LENGTH, llama_4_scaling_beta=0.1)
    settings |= {"head_dim": 128, "tie_word_embeddings": True, "llama_4_scaling": {"beta": 0.1, **_LENGTH}}
    config = Ministral3Config(**settings | overrides, pad_token_id=ids["<pad>"], eos_token_id=ids["</s>"])
    save_random(Ministral3ForCausalLM(config), folder, [ids["</s>"]])
