"""Outside material that tests fetch when they run."""

import sys

from tools import llama_cpp
from tools.cache import cached, run


def vocab_file(name):
    """llama.cpp's `ggml-vocab-NAME.gguf`. Its cases lie beside it, with `.inp` and `.out` appended."""
    return llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"


def triton_folder(version):
    """A folder that, first on PYTHONPATH, provides this release of Triton ("3.6")."""
    install = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", f"triton=={version}.0")
    return cached(f"triton-{version}", lambda folder: run(*install, "--target", folder))
