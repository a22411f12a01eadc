"""GPT-2."""

from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.building import save_random
from tests.support.vocabularies import byte_level

_SHAPE = {"vocab_size": 1024, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 1024, "n_ctx": 1024}


def build(folder, **overrides):
    end = "<|endoftext|>"
    stop = byte_level(folder, "gpt-2", [end], template="Qwen-Qwen2.5-7B-Instruct", eos_token=end)[end]
    config = GPT2Config(**_SHAPE | overrides, bos_token_id=stop, eos_token_id=stop)
    save_random(GPT2LMHeadModel(config), folder, [stop])
