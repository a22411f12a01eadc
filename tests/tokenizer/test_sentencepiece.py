"""Merges recovered from scores, against the SentencePiece library on the same pieces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import Tokenizer

from gguf_core.header import read_header
from gguf_core.tokenizer import write_tokenizer
from tests.support import Contents, checkpoint, model_file, vocab_file

WORDS = ["the", "The", "inter", "nation", "al", "aaaa", "====", "....", "\n", "\t", "1999", "ß", "мир", "中文", "🦙"]
TEXTS = st.lists(st.sampled_from(WORDS) | st.integers(1, 40).map(" ".__mul__) | st.text("abest ", max_size=9))


def reference(metadata, prefixes_space):
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.add_dummy_prefix, model.normalizer_spec.remove_extra_whitespaces = prefixes_space, False
    columns = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    return SentencePieceProcessor(model_proto=model.SerializeToString())


def rebuilt(folder, **changes):
    metadata = dict(read_header(vocab_file("llama-spm")).metadata)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    write_tokenizer(read_header(Contents(metadata, {}).write(folder / "model.gguf")), folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("prefixes_space", [True, False])
def test_same_ids_as_sentencepiece(prefixes_space, tmp_path):
    ours = rebuilt(tmp_path, add_space_prefix=prefixes_space)
    original = reference(read_header(vocab_file("llama-spm")).metadata, prefixes_space)

    @settings(derandomize=True, database=None, deadline=None, max_examples=500)
    @given(TEXTS.map("".join))
    def check(text):
        ids = ours.encode(text).ids
        assert ids == original.encode(text, add_bos=True)
        assert ours.decode(ids) == text

    check()


def test_placeholder_scores_give_way_to_the_order_of_ids(tmp_path):
    text = "The unfathomable intricacies of internationalisation bewildered everyone."
    original = reference(read_header(vocab_file("llama-spm")).metadata, prefixes_space=True)
    assert rebuilt(tmp_path, scores=[-1000.0] * 32000).encode(text).ids == original.encode(text, add_bos=True)


def test_gemmas_runs_of_spaces_and_newlines_as_sentencepiece_forms_them(tmp_path):
    write_tokenizer(read_header(model_file("gemma3")), tmp_path)
    ours = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    original = SentencePieceProcessor(model_file=str(checkpoint("gemma3") / "tokenizer.model"))
    for run in range(1, 14):
        text = " " * run + "the" + "\n" * run + " " * run + "<b>build" + " " * run
        assert ours.encode(text).ids == original.encode(text, add_bos=True)
