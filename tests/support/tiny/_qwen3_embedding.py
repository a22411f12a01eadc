"""Qwen3-Embedding: Qwen3 with sentence-transformers' pooling of the last token, which the tokenizer appends."""

import json

from tokenizers import Tokenizer, processors

from tests.support.tiny.qwen3 import build as build_qwen3
from tests.support.vocabularies import write_json

_END = "<|endoftext|>"


def build(folder):
    build_qwen3(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ending = processors.TemplateProcessing(f"$A {_END}", f"$A $B {_END}", [(_END, tokenizer.token_to_id(_END))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), ending])
    tokenizer.save(str(folder / "tokenizer.json"))
    # With an empty path, the pooling module shares the model's config.json.
    write_json(folder / "modules.json", [{"path": "", "type": "sentence_transformers.models.Pooling"}])
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"pooling_mode_lasttoken": True})
