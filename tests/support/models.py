"""Tiny models: a seeded checkpoint for each file in `tiny/`, and the GGUF files that llama.cpp makes of it."""

import hashlib
import importlib
import itertools
import re
from pathlib import Path

import numpy as np

from gguf_core.header import read_header
from tests.support.contents import Contents, Tensor
from tools import llama_cpp
from tools.cache import cached

_HERE = Path(__file__).parent
FAMILIES = tuple(sorted(path.stem for path in _HERE.glob("tiny/[!_]*.py")))
SPLIT_RULE_FILE = "split_rule.txt"

_NEEDS_IMPORTANCE = ("IQ", "Q2_K_S")
_MIXED_TYPES = "q4_K q6_K q8_0 iq4_xs q5_K q3_K iq3_s q4_0 q5_1 iq3_xxs q2_K iq4_nl q5_0 iq2_s q4_1".split()  # noqa: SIM905
_FUSED_PART = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|gate)|ssm_(alpha|beta)|ffn_(gate|up)(_exps|_shexp)?)\.weight")


def checkpoint(name, **overrides):
    """The folder that transformers loads. `overrides` replace values of the family's config."""

    def build(folder):
        folder.mkdir()
        importlib.import_module(f"tests.support.tiny.{name}").build(folder, **overrides)

    return cached(f"checkpoints/{_recipe_key(name, overrides)}/{name}", build)


def model_file(name, kind="F32", *converter_flags, **overrides):
    """The checkpoint in a float type of the converter, or in any type of `llama-quantize`."""

    def convert(file):
        folder = checkpoint(name, **overrides)
        rule = folder / SPLIT_RULE_FILE
        flags = ("--outtype", kind.lower(), "--model-name", f"tiny-{name}", *converter_flags)
        llama_cpp.convert(folder, file, *flags, pre=rule.read_text() if rule.exists() else "")

    def quantize(file):
        _quantize(model_file(name, "F32", *converter_flags, **overrides), file, kind)

    path = f"{_models_folder(name, overrides)}/{name}{''.join(converter_flags)}-{kind}.gguf"
    return cached(path, convert if kind in llama_cpp.FLOAT_KINDS else quantize)


def mixed_file(name="llama"):
    """A file in which each part of a fused layer has the next of fifteen types."""

    def quantize(file):
        floats = model_file(name)
        parts = sorted(filter(_FUSED_PART.fullmatch, read_header(floats).tensors))
        choices = [f"^{re.escape(part)}$={kind}" for part, kind in zip(parts, itertools.cycle(_MIXED_TYPES))]
        _quantize(floats, file, "IQ4_XS", *(word for choice in choices for word in ("--tensor-type", choice)))

    return cached(f"{_models_folder(name, {})}/{name}-mixed.gguf", quantize)


def dense_twin(path):
    """An F32 file that holds the dequantized weights of `path`."""

    def write(file):
        contents = Contents.read(path)
        contents.tensors = {name: Tensor.of(tensor.values()) for name, tensor in contents.tensors.items()}
        contents.metadata["general.file_type"] = 0
        contents.write(file)

    return cached(f"twins/{_digest(Path(path).read_bytes())}/{Path(path).stem}-twin.gguf", write)


def _quantize(floats, file, kind, *flags):
    if kind.startswith(_NEEDS_IMPORTANCE):
        flags = ("--imatrix", _even_importance(floats).write(file.with_name("imatrix.gguf")), *flags)
    llama_cpp.quantize(floats, file, kind, *flags)


def _even_importance(floats):
    """The importance matrix that the smallest types insist on. Random weights favour no column."""
    metadata = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    tensors = {}
    for name, info in read_header(floats).tensors.items():
        experts = info.shape[0] if len(info.shape) == 3 else 1
        tensors[f"{name}.in_sum2"] = Tensor.of(np.ones((experts, info.shape[-1])))
        tensors[f"{name}.counts"] = Tensor.of(np.ones((experts, 1)))
    return Contents({"general.type": "imatrix", **metadata}, tensors)


def _sources(module):
    """The code that shapes a checkpoint: its own file, and the builders that this imports."""
    code = (_HERE / f"{module.replace('.', '/')}.py").read_bytes()
    imported = re.findall(r"^from tests\.support\.((?:tiny\.\w+|building|vocabularies)) import", code.decode(), re.M)
    return {code}.union(*map(_sources, imported))


def _recipe_key(name, overrides):
    return _digest(*sorted(_sources(f"tiny.{name}")), repr(sorted(overrides.items())).encode())


def _models_folder(name, overrides):
    """Named by the checkpoint's bytes, so an edit that leaves those alone converts nothing again.

    The name is noted down, so that a copy of the cache without the checkpoints still finds its files.
    """

    def note(file):
        file.write_text(_digest(*(path.read_bytes() for path in sorted(checkpoint(name, **overrides).iterdir()))))

    return f"models/{cached(f'models/{name}-{_recipe_key(name, overrides)}.txt', note).read_text()}"


def _digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
