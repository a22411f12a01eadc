"""Folders as people have them, filled with links to a few small files."""

import functools

import numpy as np

from tests.support.contents import Contents, Tensor
from tests.support.models import checkpoint, model_file
from tests.support.seeing import SEERS
from tools import llama_cpp
from tools.cache import cached


def split_llama():
    """The folder of the untied llama as the converter splits it, with no tensor in the first part."""

    def split(folder):
        folder.mkdir()
        flags = ("--outtype", "f32", "--split-max-tensors", "12", "--no-tensor-first-split")
        llama_cpp.convert(checkpoint("llama"), folder / "m.gguf", *flags, pre="llama-bpe")

    return cached(model_file("llama").with_name("llama-split"), split)


def split_parts(stem):
    """The parts of `split_llama` by name, with `stem` in place of their own."""
    return {stem + part.name.removeprefix("m"): part for part in sorted(split_llama().iterdir())}


def fill(folder, files):
    """`files` maps each name to a file to link to, or to bytes."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content) if isinstance(content, bytes) else path.symlink_to(content)
    return folder


class Samples:
    """One file of each role. The companions fit `model`."""

    def __init__(self, folder):
        self._folder = folder

    @property
    def with_mtp(self):
        return model_file("qwen35", "Q4_K_M")

    @functools.cached_property
    def model(self):
        """Declares an MTP layer, and lacks it."""
        return self._write("model", self._only(lambda name: not name.startswith(self._mtp_block)))

    @functools.cached_property
    def sidecar(self):
        def is_kept(name):
            return name.startswith(self._mtp_block) or not name.startswith("blk.")

        return self._write("sidecar", self._only(is_kept))

    def projector(self):
        return SEERS["qwen35"].projector()

    def other(self, name, metadata):
        return self._write(name, Contents(metadata, {"weight": Tensor.of(np.ones((2, 32)))}))

    @functools.cached_property
    def _original(self):
        return Contents.read(self.with_mtp)

    @property
    def _mtp_block(self):
        return f"blk.{self._original.metadata['qwen35.block_count'] - 1}."

    def _only(self, is_kept):
        tensors = {name: tensor for name, tensor in self._original.tensors.items() if is_kept(name)}
        return Contents(self._original.metadata, tensors)

    def _write(self, name, contents):
        path = self._folder / f"{name}.gguf"
        return path if path.exists() else contents.write(path)
