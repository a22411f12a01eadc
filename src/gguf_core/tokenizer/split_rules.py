"""How byte-level BPE tokenizers cut text into words. The file keeps only a label, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]
    """Applied in turn. Each match, and each stretch between two matches, is a word."""
    composes: bool = False
    """The original normalises text to NFC, which llama.cpp does not."""
    whole_words: bool = False
    """A word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """What holds for a file that does not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LINE_END, _CJK = r"[\r\n]", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_letters(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "", only: str = "", trailing: str = r"\r\n/") -> str:
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|{_SPACES}"


_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_GPT_4O = _by_case(_THREE_DIGITS, f"{_CONTRACTION}?")
_KIMI = r"\p{Han}+|" + _by_case(_THREE_DIGITS, f"{_CONTRACTION}?", only=r"&&[^\p{Han}]", trailing=r"\r\n")
_RULES_BY_LABELS = {
    ("gpt-2", "phi-2", "gigachat"): SplitRule((_GPT2,)),
    ("mpt", "olmo"): SplitRule((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact", "codeshell", "minerva-7b"): SplitRule((_DIGIT, _GPT2)),
    ("command-r",): SplitRule((_DIGIT, _GPT2), composes=True),
    ("falcon",): SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"): SplitRule(
        (_by_letters(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): SplitRule((_by_letters(_THREE_DIGITS),)),
    ("glm4",): SplitRule((_by_letters(_THREE_DIGITS),), whole_words=True),
    ("stablelm2", "solar-open"): SplitRule((_by_letters(_DIGIT),)),
    ("minicpm5",): SplitRule((_THREE_DIGITS, _by_letters(r"\p{N}+")), whole_words=True),
    ("qwen2", "deepseek-r1-qwen", "megrez"): SplitRule((_by_letters(_DIGIT),), composes=True),
    ("qwen35",): SplitRule((_by_letters(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    ("tekken", "pixtral"): SplitRule((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    ("gpt-4o", "kanana2"): SplitRule((_GPT_4O,), whole_words=True),
    ("llama4",): SplitRule((_GPT_4O,), whole_words=True, adds_bos=True),
    ("kimi-k2",): SplitRule((_KIMI,), whole_words=True),
    ("deepseek-v3",): SplitRule((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
    ("deepseek-coder",): SplitRule((_LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    ("deepseek-llm",): SplitRule(
        (_LINE_END, r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_PUNCTUATION, r"\s+$", _CJK, _DIGIT)
    ),
}
SPLIT_RULES = {label: rule for labels, rule in _RULES_BY_LABELS.items() for label in labels}
