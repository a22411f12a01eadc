"""Real vocabularies, against the ids that llama.cpp recorded from the original tokenizers."""

import unicodedata

import pytest
from tokenizers import Tokenizer

from gguf_core.header import read_header
from gguf_core.tokenizer import stop_token_ids, write_tokenizer
from tests.support import vocab_file
from tests.tokenizer.recorded import recorded_cases

NAMES = (
    "command-r",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gemma-4",
    "gpt-2",
    "llama-bpe",
    "llama-spm",
    "mpt",
    "phi-3",
    "qwen2",
    "qwen35",
    "refact",
    "starcoder",
)


@pytest.mark.parametrize("name", NAMES)
def test_recorded_cases_encode_and_decode(name, tmp_path):
    write_tokenizer(read_header(vocab_file(name)), tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    cases = recorded_cases(name)
    if name == "qwen35":  # recorded without the original's NFC; test_qwen35_composes_accents has these cases
        cases = {text: ids for text, ids in cases.items() if unicodedata.is_normalized("NFC", text)}
    assert len(cases) > 40
    assert {text: tokenizer.encode(text, add_special_tokens=False).ids for text in cases} == cases
    assert [tokenizer.decode(ids) for ids in cases.values()] == list(cases)


def test_qwen35_composes_accents(tmp_path):
    from transformers import Qwen3_5Tokenizer

    header = read_header(vocab_file("qwen35"))
    original = Qwen3_5Tokenizer(
        vocab={token: index for index, token in enumerate(header.metadata["tokenizer.ggml.tokens"])},
        merges=[tuple(merge.split(" ")) for merge in header.metadata["tokenizer.ggml.merges"]],
    )
    write_tokenizer(header, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in [*recorded_cases("qwen35"), "नमस्ते दुनिया", "สวัสดีครับ"]:
        assert tokenizer.encode(text).ids == original.encode(text)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gemma-4", [1, 50, 106]),  # not 212, the HTML tag </s>
        ("llama-bpe", [128001, 128009]),
        ("llama-spm", [2]),
        ("phi-3", [32000, 32007]),
        ("qwen2", [151643, 151645]),  # not 128247, the HTML tag </s>
    ],
)
def test_stop_tokens(name, stops):
    assert stop_token_ids(read_header(vocab_file(name))) == stops
