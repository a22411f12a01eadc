"""The tokenizer files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from gguf_core.errors import refusal
from gguf_core.header import Header
from gguf_core.tokenizer.named_templates import NAMED
from gguf_core.tokenizer.vocabulary import Vocabulary

_TEMPLATE_KEY = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def write_tokenizer(header: Header, folder: Path) -> None:
    """Write tokenizer.json and tokenizer_config.json, or raise `GGUFError` with --tokenizer as the remedy."""
    from gguf_core.tokenizer.building import build_tokenizer  # a snapshot that exists needs no `tokenizers`

    vocabulary = Vocabulary(header)
    tokenizer = build_tokenizer(vocabulary)
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "fix_mistral_regex": False,  # else transformers takes any large vocabulary for Mistral's, and warns
    }
    for name, role in _ROLES.items():
        # An explicit null keeps transformers from adding a default token that the model lacks.
        index = vocabulary.marker_id(role)
        config[name] = None if index is None else tokenizer.id_to_token(index)
    templates = chat_templates(header)
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:  # in a list, not in files, so that a name never becomes a path
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def check_tokenizer(header: Header) -> None:
    """Raise what `write_tokenizer` would, in a fraction of its time."""
    from gguf_core.tokenizer.building import check_vocabulary

    check_vocabulary(Vocabulary(header))
    chat_templates(header)


def chat_templates(header: Header) -> dict[str, str]:
    """The file's chat templates by name. The main one is "default"."""
    templates = {}
    for key in header.metadata:
        if key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}."):
            if not isinstance(text := header.metadata[key], str):
                remedy = "Pass --tokenizer with the original model, or download the file again"
                raise refusal(header.path, f"the key {key:.80} is not text", remedy)
            if text:
                templates[key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or "default"] = NAMED.get(text, text)
    return templates
