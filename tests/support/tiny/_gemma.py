"""What the Gemma builders share: a SentencePiece vocabulary trained with Gemma's settings."""

import json

from transformers import AddedToken, GemmaTokenizer

from tests.support.building import SHAPE, save_random
from tests.support.tiny._pieces import trained_pieces
from tests.support.vocabularies import copy_template, write_json

# The window is shorter than the tests' prompts.
GEMMA_SHAPE = SHAPE | {"head_dim": 128, "sliding_window": 32}
TURN_MARKERS = ("<start_of_turn>", "<end_of_turn>")

_CONTROL = ("<pad>", "<eos>", "<bos>", "<unk>")
_PLAIN = ("\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<b>", "</s>")


def gemma_tokenizer(folder, markers, template, size=SHAPE["vocab_size"], plain_tokens_are_added=True):
    """Returns the ids by token."""
    model, ids, merges = trained_pieces(
        size,
        user_defined_symbols=["<mask>", *markers, *_PLAIN],
        **{f"{piece[1:-1]}_id": index for index, piece in enumerate(_CONTROL)},
        **{f"{piece[1:-1]}_piece": piece for piece in _CONTROL},
        add_dummy_prefix=False,
    )
    tokenizer = GemmaTokenizer(vocab=ids, merges=merges, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(marker, special=True, normalized=False) for marker in markers])
    if plain_tokens_are_added:
        tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in _PLAIN])
    tokenizer.save_pretrained(folder)
    if plain_tokens_are_added:  # as published before Gemma 4, and where the converter looks
        (folder / "tokenizer.model").write_bytes(model)
        added = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
        config = folder / "tokenizer_config.json"
        write_json(config, json.loads(config.read_text()) | {"added_tokens_decoder": added})
    copy_template(folder, template)
    return ids


def save_gemma(model, folder, stops):
    save_random(model, folder, stops, embedding_scale=0.08)  # Gemma multiplies embeddings by sqrt(hidden_size)
