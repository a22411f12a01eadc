"""Mistral's real vocabularies, which `mistral_common` carries, against that library's own ids for texts and chats."""

import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoTokenizer

from gguf_core.header import Header
from gguf_core.tokenizer import write_tokenizer
from tests.tokenizer.recorded import recorded_cases

CHAT = [
    {"role": "user", "content": "Hi  there"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "What is 2+2?\nSay it in Français."},
]
SYSTEM = {"role": "system", "content": "Be brief."}


def metadata_of(source, folder):
    """What the converter writes for a model in Mistral's own format, by the class that it uses."""
    from gguf.vocab import MistralVocab

    folder.mkdir()
    shutil.copy(source, folder / ("tekken.json" if "tekken" in source.name else source.name.split("instruct_")[-1]))
    for path in folder.glob("tokenizer_*"):
        path.rename(folder / f"tokenizer.model{path.suffix}")
    vocabulary = MistralVocab(folder)
    tokens, scores, types = zip(*vocabulary.all_tokens(), strict=True)
    keys = {"model": vocabulary.gguf_tokenizer_model, "tokens": [token.decode() for token in tokens]}
    keys |= {"scores": list(scores), "token_type": list(map(int, types)), "bos_token_id": 1, "eos_token_id": 2}
    if "tekken" in source.name:
        keys |= {"pre": "tekken", "merges": vocabulary.extract_vocab_merges_from_model()}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(("template", "file"), [
    ("mistral-v1", "tokenizer.model.v1"),
    ("mistral-v3", "mistral_instruct_tokenizer_240323.model.v3"),
    ("mistral-v7", "mistral_instruct_tokenizer_241114.model.v7"),
    pytest.param("mistral-v3-tekken", "tekken_240718.json", marks=pytest.mark.slow),
])  # fmt: skip
def test_a_file_that_only_names_its_template(template, file, tmp_path):
    source = Path(str(files("mistral_common") / "data" / file))
    metadata = metadata_of(source, tmp_path / "original") | {"tokenizer.chat_template": template}
    write_tokenizer(Header(Path("model.gguf"), metadata, {}, ""), tmp_path)
    ours, original = AutoTokenizer.from_pretrained(tmp_path), MistralTokenizer.from_file(str(source))

    for chat in (CHAT, [SYSTEM, CHAT[0]], [SYSTEM, *CHAT]):
        expected = original.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens
        assert ours.apply_chat_template(chat, return_dict=False) == expected
    # Mistral's tokenizer.json, which we follow, adds no space to a text that starts with one.
    texts = [text for text in recorded_cases("llama-spm") if "tekken" in file or not text.startswith(" ")]
    expected = {text: original.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False) for text in texts}
    assert {text: ours.encode(text) for text in texts} == expected
