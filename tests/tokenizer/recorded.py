"""The texts and ids that llama.cpp recorded from the original tokenizers."""

from pathlib import Path

from tests.support import vocab_file

SEPARATOR = "\n__ggml_vocab_test__\n"


def recorded_cases(name):
    texts = Path(f"{vocab_file(name)}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{vocab_file(name)}.out").read_text().splitlines()
    return {text: [int(word) for word in line.split()] for text, line in zip(texts, lines, strict=True)}
