"""StableLM 2 1.6B: LayerNorm, attention biases, and a quarter of each head rotated."""

from transformers import StableLmConfig, StableLmForCausalLM

from tests.support.building import save_random
from tests.support.tiny._small import SMALL, rope
from tests.support.vocabularies import byte_level


def build(folder, **overrides):
    end = "<|endoftext|>"
    stop = byte_level(folder, "stablelm2", [end], template="Qwen-Qwen2.5-7B-Instruct", eos_token=end)[end]
    settings = SMALL | rope(1e4, partial_rotary_factor=0.25) | {"use_qkv_bias": True}
    save_random(StableLmForCausalLM(StableLmConfig(**settings | overrides, eos_token_id=stop)), folder, [stop])
