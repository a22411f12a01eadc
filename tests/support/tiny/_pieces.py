"""Small SentencePiece vocabularies, and Llama 2's tokenizer for the families that inherit it."""

import io

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from tests.support.vocabularies import write_json
from tools import llama_cpp


def trained_pieces(size, **settings):
    """The bytes of a tokenizer.model, its ids by piece, and its merges."""
    texts = (llama_cpp.source() / name for name in ("LICENSE", "CONTRIBUTING.md", "docs/build.md"))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for path in texts for line in path.read_text().splitlines() if line),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        split_digits=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = {pieces.id_to_piece(index): index for index in range(size)}
    return model.getvalue(), ids, generate_merges(ids, {piece: pieces.get_score(index) for piece, index in ids.items()})


def sentence_pieces(folder, control=(), added=(), *, spaces_after_markers, size=1000, **named):
    """`control` are part of the trained vocabulary, and `added` are `AddedToken`s that follow it. Returns all ids."""
    model, ids, merges = trained_pieces(size, control_symbols=list(control), allow_whitespace_only_pieces=True)
    (folder / "tokenizer.model").write_bytes(model)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if spaces_after_markers:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    trained = [AddedToken(token, special=True, normalized=False) for token in ("<unk>", "<s>", "</s>", *control)]
    tokenizer.add_tokens([*(token for token in trained if token.content not in map(str, added)), *added])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    markers = {index: token.__getstate__() for index, token in tokenizer.get_added_tokens_decoder().items()}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "unk_token": "<unk>"}
    write_json(folder / "tokenizer_config.json", settings | named | {"added_tokens_decoder": markers})
    return tokenizer.get_vocab()
