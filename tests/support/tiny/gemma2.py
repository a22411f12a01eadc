"""Gemma 2, with soft caps that are low enough to bite."""

from transformers import Gemma2Config, Gemma2ForCausalLM

from tests.support.tiny._gemma import GEMMA_SHAPE, TURN_MARKERS, gemma_tokenizer, save_gemma


def build(folder, **overrides):
    ids = gemma_tokenizer(folder, TURN_MARKERS, "google-gemma-2-2b-it")
    settings = {"query_pre_attn_scalar": 128, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0}
    config = Gemma2Config(**GEMMA_SHAPE | settings | overrides)
    save_gemma(Gemma2ForCausalLM(config), folder, [ids["<eos>"], ids["<end_of_turn>"]])
