"""The converter's files give back the tokenizer of their checkpoint, as vLLM loads it from the snapshot."""

import functools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.header import Header, read_header
from gguf_core.snapshot import build_snapshot
from gguf_core.tokenizer import check_tokenizer, write_tokenizer
from tests.support import FAMILIES, checkpoint, model_file, smollm2, smollm2_checkpoint

FRAGMENTS = [" ", "   ", "\n", "\n\n", "\t", "the", " The", "'LL", "12345", "e\u0301", "é", "नमस्ते", "🦙", "▁", "</s>"]
CONVERSATION = [
    {"role": "user", "content": "Hi  there"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "What is 2+2?"},
]
TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add one.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}},
    },
}


@pytest.fixture(scope="module", params=[*FAMILIES, "smollm2"])
def pair(request, tmp_path_factory):
    """Ours, and the original."""
    name = request.param
    file, original = (smollm2(), smollm2_checkpoint()) if name == "smollm2" else (model_file(name), checkpoint(name))
    snapshot = build_snapshot(open_model(file), tmp_path_factory.mktemp("cache"))
    return AutoTokenizer.from_pretrained(snapshot), AutoTokenizer.from_pretrained(original)


def test_same_vocabulary_and_roles(pair):
    ours, original = pair
    assert ours.get_vocab() == original.get_vocab()
    assert (ours.eos_token_id, ours.pad_token_id) == (original.eos_token_id, original.pad_token_id)


def test_same_ids_and_text(pair):
    ours, original = pair
    markers = sorted(original.get_added_vocab())

    @settings(derandomize=True, database=None, deadline=None, max_examples=200)
    @given(st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(markers) | st.text(max_size=4)).map("".join))
    @example("".join(markers))
    def check(text):
        ids = original.encode(text)
        assert ours.encode(text) == ids
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == original.decode(ids, skip_special_tokens=skip)

    check()


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}, {"enable_thinking": True}, {"tools": [TOOL]}])
def test_same_chat_prompt(pair, options):
    ours, original = (
        functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
        for tokenizer in pair
    )
    assert ours(CONVERSATION, **options) == original(CONVERSATION, **options)


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "gemma4"])
def test_the_quick_check_of_a_tokenizer_refuses_what_building_it_does(family, tmp_path):
    def outcome(function, *arguments):
        try:
            function(*arguments)
        except GGUFError as error:
            return str(error)

    header = read_header(model_file(family))
    keys = [key for key in header.metadata if key.startswith("tokenizer.")]
    refusals = 0
    for key in [*keys, "tokenizer.ggml.add_eos_token", "tokenizer.ggml.unknown_token_id"]:
        for change in ({}, {key: "odd"}, {key: ["odd"]}):
            metadata = {name: value for name, value in header.metadata.items() if name != key} | change
            changed = Header(header.path, metadata, {}, "")
            message = outcome(check_tokenizer, changed)
            assert message == outcome(write_tokenizer, changed, tmp_path)
            refusals += bool(message)
    assert refusals > len(keys)
