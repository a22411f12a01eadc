"""Rebuild the original tokenizer from a file's vocabulary."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from gguf_core.tokenizer.split_rules import SPLIT_RULES
from gguf_core.tokenizer.stops import TURN_ENDS
from gguf_core.tokenizer.vocabulary import TokenType, Vocabulary

_Merges = list[tuple[str, str]]

_SPACE = "▁"
_MARKER_TYPES = (TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNKNOWN)
# Some converters left these as normal tokens, which no merge would ever reach.
_TURN_MARKERS = TURN_ENDS | {"<|im_start|>", "<start_of_turn>"}
# All special in the original. The converter demotes some on purpose, and misses those that the config gives no role.
_GEMMA4_MARKER = re.compile(r'<\|[a-z_"]+\|?>|<[a-z_]+\|>')
_SPACED_INSTRUCTION = re.compile(r"""['"] \[INST\] |^mistral-v1$""")
# Phi-3's markers swallow the white space after them, all but these. The file does not say so.
_PHI3_PLAIN_MARKERS = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    return _BUILDERS[_kind(vocabulary)](vocabulary)


def check_vocabulary(vocabulary: Vocabulary) -> None:
    """Read every key that the builder would, and so refuse what it would."""
    kind = _kind(vocabulary)
    if kind == "gpt2":
        _split_label(vocabulary)
    if kind == "llama":
        vocabulary.scores()
        vocabulary.value("add_space_prefix", bool, True)
    else:
        vocabulary.check_merges()
    _ = vocabulary.types
    for role in ("bos", "eos"):
        vocabulary.value(f"add_{role}_token", bool, False)
    for role in ("bos", "eos", "unknown", "padding"):
        vocabulary.token_id(role)


def _kind(vocabulary: Vocabulary) -> str:
    if (kind := vocabulary.value("model", str)) not in _BUILDERS:
        raise vocabulary.refusal("model", f"is {kind!r:.60}, not one of {', '.join(_BUILDERS)}")
    return kind


def _split_label(vocabulary: Vocabulary) -> str:
    default = "gpt-2" if vocabulary.architecture == "gpt2" else None  # for files older than the key
    if (label := vocabulary.value("pre", str, default)) not in SPLIT_RULES:
        raise vocabulary.refusal("pre", f"names the unknown split rule {label!r:.60}")
    return label


def _byte_level(vocabulary: Vocabulary) -> Tokenizer:
    rule = SPLIT_RULES[_split_label(vocabulary)]
    tokenizer = _bpe(vocabulary.tokens, vocabulary.merges(), ignore_merges=rule.whole_words)
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_markers(tokenizer, vocabulary.tokens, vocabulary.types)
    _frame_texts(tokenizer, vocabulary, rule.adds_bos)
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    tokens, types = vocabulary.tokens, vocabulary.types
    prefixes_space = vocabulary.value("add_space_prefix", bool, True)
    scores = {
        token: score
        for token, score, kind in zip(tokens, vocabulary.scores(), types, strict=True)
        if kind == TokenType.NORMAL
    }
    if len(set(scores.values())) == 1:
        # Converted without a tokenizer.model, so every score is a placeholder. Ids follow the order of training.
        scores = {token: -index for index, token in enumerate(scores)}
    # The converter spells Gemma's runs of spaces with real ones. The original forms them before any other piece.
    runs = {
        token: _SPACE * len(token)
        for token, kind in zip(tokens, types, strict=True)
        if kind == TokenType.USER_DEFINED and not token.strip(" ")
    }
    merges = _merges_from_scores(scores | dict.fromkeys(runs.values(), math.inf))
    tokens = [runs.get(token, token) for token in tokens]
    tokenizer = _with_byte_fallback(vocabulary, tokens, types, merges, prefixes_space)
    if prefixes_space and ("[INST]" in tokens or _SPACED_INSTRUCTION.search(vocabulary.template)):
        # Mistral's newer templates write the space after a marker themselves, and their tokenizers add no second.
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    return tokenizer


def _gemma4(vocabulary: Vocabulary) -> Tokenizer:
    tokens = vocabulary.tokens
    types = [
        TokenType.CONTROL if _GEMMA4_MARKER.fullmatch(token) else kind
        for token, kind in zip(tokens, vocabulary.types, strict=True)
    ]
    return _with_byte_fallback(vocabulary, tokens, types, vocabulary.merges(), prefixes_space=False)


_BUILDERS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
}


def _with_byte_fallback(
    vocabulary: Vocabulary, tokens: Sequence[str], types: Sequence[int], merges: _Merges, prefixes_space: bool
) -> Tokenizer:
    """BPE over the characters of the whole text, with a visible space and a token for each byte."""
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixes_space:
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    unknown = vocabulary.token_id("unknown")
    if unknown is None and TokenType.UNKNOWN in types:
        unknown = types.index(TokenType.UNKNOWN)
    fallback = {} if unknown is None else {"unk_token": tokens[unknown], "fuse_unk": True}
    tokenizer = _bpe(tokens, merges, byte_fallback=True, **fallback)
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    _add_markers(tokenizer, tokens, types, is_phi3=vocabulary.architecture == "phi3")
    _frame_texts(tokenizer, vocabulary, adds_bos=True)
    return tokenizer


def _merges_from_scores(scores: dict[str, float]) -> _Merges:
    """SentencePiece joins whichever two neighbours make the piece with the highest score."""
    lengths = sorted(set(map(len, scores)))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in lengths[: bisect.bisect_left(lengths, len(piece))]
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Among equals it takes the leftmost pair, so a run of spaces grows from its start.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _bpe(tokens: Sequence[str], merges: _Merges, **options: object) -> Tokenizer:
    ids = dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))
    # The converter respells added tokens, which strands their merges. They are matched before any merge anyway.
    if not set(tokens).issuperset(itertools.chain(map("".join, merges), itertools.chain.from_iterable(merges))):
        merges = [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
    return Tokenizer(models.BPE(ids, merges, **options))


def _add_markers(tokenizer: Tokenizer, tokens: Sequence[str], types: Sequence[int], is_phi3: bool = False) -> None:
    """Register the tokens that are matched whole. Replies leave out the special ones, and show the others."""
    markers = []
    for token, kind in zip(tokens, types, strict=True):
        if kind in _MARKER_TYPES or token in _TURN_MARKERS:
            swallows = is_phi3 and token not in _PHI3_PLAIN_MARKERS
            markers.append(AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=swallows))
    tokenizer.add_tokens(markers)


def _frame_texts(tokenizer: Tokenizer, vocabulary: Vocabulary, adds_bos: bool) -> None:
    """Put BOS before a text and EOS after it, where the file asks for them."""
    used = []
    for role, default in (("bos", adds_bos), ("eos", False)):
        if vocabulary.value(f"add_{role}_token", bool, default) and (index := vocabulary.token_id(role)) is not None:
            used.append({"id": role, "ids": [index], "tokens": [vocabulary.tokens[index]]})
    # The template names roles, since it would read a "$" or ":" in a token's own text as syntax.
    roles = {token["id"] for token in used}
    first, second = ([part for part in ("bos", text, "eos") if part in roles or part == text] for text in ("$A", "$B"))
    pair = [*first, *(f"{part}:1" for part in second)]
    tokenizer.post_processor = processors.TemplateProcessing(single=first, pair=pair, special_tokens=used)
