"""Rules and refusals, on small handwritten vocabularies."""

from pathlib import Path

import pytest
from jinja2.exceptions import SecurityError
from transformers import AutoTokenizer

from gguf_core.errors import GGUFError
from gguf_core.header import Header
from gguf_core.tokenizer import stop_token_ids, write_tokenizer
from gguf_core.tokenizer.split_rules import SPLIT_RULES

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
TOKENS = dict.fromkeys(["a", "b", "ab", "ba"], NORMAL) | {"<$b:1>": CONTROL, "<e>": CONTROL, "<think>": USER_DEFINED}
HELLO = [{"role": "user", "content": "ab"}]


def header(more_tokens=None, templates=None, **changes):
    """A value of None takes the key out."""
    tokens = TOKENS | (more_tokens or {})
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": list(tokens), "token_type": list(tokens.values())}
    keys |= {"merges": ["a b"], "bos_token_id": 4, "eos_token_id": 5} | changes
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    metadata |= {f"tokenizer.chat_template{suffix}": text for suffix, text in (templates or {}).items()}
    return Header(Path("model.gguf"), metadata, {}, "")


@pytest.fixture
def load(tmp_path):
    def load(*args, **changes):
        write_tokenizer(header(*args, **changes), tmp_path)
        return AutoTokenizer.from_pretrained(tmp_path)

    return load


@pytest.mark.parametrize(
    ("changes", "ids"),
    [
        ({}, [2]),
        ({"add_bos_token": True}, [4, 2]),
        ({"add_bos_token": True, "add_eos_token": True}, [4, 2, 5]),
        ({"pre": "llama-bpe"}, [4, 2]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [2]),
        ({"pre": "llama-bpe", "bos_token_id": None}, [2]),
    ],
)
def test_bos_and_eos_frame_a_text(load, changes, ids):
    assert load(**changes).encode("ab") == ids


@pytest.mark.parametrize(("label", "ids"), [("llama-bpe", [3]), ("qwen2", [1, 0])])
def test_only_some_rules_take_whole_words_without_merges(load, label, ids):
    assert load(pre=label).encode("ba", add_special_tokens=False) == ids


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("tekken", ["camel", "Case", "'s", "Ġ", "1", "2", "3", "4", ".Ċ/"]),
        ("gpt-4o", ["camel", "Case's", "Ġ", "123", "4", ".Ċ/"]),
        ("kimi-k2", ["camel", "Case's", "Ġ", "123", "4", ".Ċ", "/"]),
        ("minicpm5", ["camelCase", "'s", "Ġ", "123", "4", ".Ċ", "/"]),
    ],
)
def test_rules_that_have_no_recorded_cases(load, label, words):
    splitter = load(pre=label).backend_tokenizer.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("camelCase's 1234.\n/")] == words


@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED])
def test_a_chat_marker_is_one_token_and_ends_a_turn_whatever_its_type(load, kind):
    assert load({"<|im_end|>": kind}).encode("a<|im_end|>b") == [0, 7, 1]
    assert stop_token_ids(header({"<|im_end|>": kind})) == [5, 7]


def test_replies_show_user_defined_tokens_and_hide_control_tokens(load):
    assert load().decode([4, 6, 0, 5], skip_special_tokens=True) == "<think>a"


@pytest.mark.parametrize("kind", [UNUSED, USER_DEFINED])
def test_fillers_are_no_tokens(load, kind):
    tokenizer = load({"[PAD7]": kind})
    assert (len(tokenizer), tokenizer.decode([0, 7])) == (7, "a")


def test_a_default_id_does_not_make_a_letter_special(load):
    tokenizer = load(bos_token_id=0, padding_token_id=1)
    assert tokenizer.encode("ab") == [2]
    assert tokenizer.decode([0, 1], skip_special_tokens=True) == "ab"


def test_an_id_out_of_range_means_none(load):
    assert load(padding_token_id=2**32 - 1).pad_token is None


@pytest.mark.parametrize(
    ("tokens", "changes", "stops"),
    [
        ({"</s>": USER_DEFINED}, {}, [5]),
        ({"</s>": CONTROL}, {}, [5, 7]),
        ({"<|end|>": CONTROL}, {}, [5, 7]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, {}, [5, 8, 9]),
        ({"<|user|>": CONTROL, "<|observation|>": CONTROL}, {"eot_token_id": 7, "eom_token_id": 8}, [5, 7, 8]),
        ({"<|im_end|>": CONTROL}, {"model": "rwkv", "pre": "new"}, [5, 7]),
        ({}, {"tokens": None}, []),
    ],
)
def test_stop_tokens(tokens, changes, stops):
    assert stop_token_ids(header(tokens, **changes)) == stops


def test_named_templates(load, tmp_path):
    tokenizer = load(templates={"": "plain", ".tool_use": "tools", ".../rag": "documents"})
    options = ({}, {"tools": [{"name": "add"}]}, {"chat_template": "../rag"})
    assert [tokenizer.apply_chat_template(HELLO, tokenize=False, **o) for o in options] == [
        "plain",
        "tools",
        "documents",
    ]
    assert {path.name for path in tmp_path.iterdir()} == {"tokenizer.json", "tokenizer_config.json"}


def test_a_template_cannot_reach_python(load):
    tokenizer = load(templates={"": "{{ messages.__class__.__mro__ }}"})
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template(HELLO)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "brand-new"}, "unknown split rule 'brand-new'"),
        ({"pre": "default"}, "unknown split rule 'default'"),
        ({"pre": None}, "pre is missing"),
        ({"model": "rwkv"}, "model is 'rwkv', not one of"),
        ({"model": None}, "model is missing"),
        ({"model": "llama"}, "scores is missing"),
        ({"tokens": []}, "tokens is empty"),
        ({"tokens": [1, 2]}, "tokens is not a list of str"),
        ({"token_type": [1]}, "token_type has 1 entries for 7 tokens"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["ab"]}, "not a pair"),
        ({"eos_token_id": "5"}, "eos_token_id is '5'"),
        ({"templates": {"": 3}}, "chat_template is not text"),
    ],
)
def test_refusals_name_the_file_the_cause_and_the_remedy(load, changes, cause):
    with pytest.raises(GGUFError, match=rf"^model\.gguf: .*{cause}.*--tokenizer"):
        load(**changes)


def test_the_manual_lists_every_split_rule():
    manual = (Path(__file__).parents[2] / "docs" / "tokenizers.md").read_text()
    assert [label for label in SPLIT_RULES if f"`{label}`" not in manual] == []
