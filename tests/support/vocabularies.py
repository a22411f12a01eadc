"""Small tokenizers with each family's own rules and markers. They share no code with the product's."""

import json
import shutil

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from gguf_core.header import read_header
from tests.support.models import SPLIT_RULE_FILE
from tests.support.outside import vocab_file
from tools import llama_cpp

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = _ENDING + r"|[^\r\n\p{L}\p{N}]?"
_AFTER = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "gpt-2 olmo": [_GPT2],
    "refact": [r"\p{N}", _GPT2],
    "llama-bpe glm4 dbrx": [_BEFORE + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _AFTER],
    "qwen2 stablelm2": [_BEFORE + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _AFTER],
    "qwen35": [_BEFORE + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _AFTER],
    "tekken": [rf"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|\p{{N}}{_CASED_REST}"],
    "gpt-4o llama4": [rf"{_UPPER}*{_LOWER}+{_ENDING}?|{_UPPER}+{_LOWER}*{_ENDING}?|\p{{N}}{{1,3}}{_CASED_REST}"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"""
        + _AFTER,
    ],
}
_WHOLE_WORDS = ("llama-bpe", "glm4", "tekken", "gpt-4o", "llama4")
_COMPOSING = ("qwen2", "qwen35", "olmo")


def byte_level(folder, rule, control, plain=(), *, template, size=1000, adds_bos=True, **named):
    """GPT-2's first `size` tokens, then the markers, whose ids are returned by name.

    `rule` is a `tokenizer.ggml.pre` label. `named` holds `eos_token` and the like; a `bos_token` starts every text
    if `adds_bos`. The converter fills the ids that remain up to the config's `vocab_size` with unused tokens.
    """
    gpt2 = read_header(vocab_file("gpt-2")).metadata
    vocabulary = {token: index for index, token in enumerate(gpt2["tokenizer.ggml.tokens"][:size])}
    merges = [tuple(merge.split(" ")) for merge in gpt2["tokenizer.ggml.merges"][: size - 256]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule in _WHOLE_WORDS))
    if rule in _COMPOSING:
        tokenizer.normalizer = normalizers.NFC()
    (patterns,) = (patterns for rules, patterns in _SPLITS.items() if rule in rules.split())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in control])
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in plain])
    ids = {token: tokenizer.token_to_id(token) for token in (*control, *plain)}
    steps = [processors.ByteLevel(trim_offsets=False)]
    if adds_bos and (bos := named.get("bos_token")):
        steps.append(processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", [(bos, ids[bos])]))
    tokenizer.post_processor = processors.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})
    (folder / SPLIT_RULE_FILE).write_text(rule)
    copy_template(folder, template)
    return ids


def qwen(folder, rule, template):
    """Returns the markers' ids, and the ids that end a turn."""
    words = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad")
    plain = [f"<{slash}{word}>" for word in ("tool_call", "tool_response", "think") for slash in ("", "/")]
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    ids = byte_level(folder, rule, [f"<|{word}|>" for word in words], plain, template=template, **named)
    return ids, [ids["<|im_end|>"], ids["<|endoftext|>"]]


def copy_template(folder, name):
    """Take the chat template from llama.cpp's collection of the published ones."""
    shutil.copy(llama_cpp.source() / "models" / "templates" / f"{name}.jinja", folder / "chat_template.jinja")


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")
