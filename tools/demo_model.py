"""SmolLM2-135M-Instruct, from its publisher, through llama.cpp's own tools. As a script, prints the file's path."""

import hashlib
import shutil
from pathlib import Path

from tools import llama_cpp
from tools.cache import cached

_NAME = "SmolLM2-135M-Instruct"
_WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"


def smollm2_checkpoint() -> Path:
    return cached(f"real/{_NAME}", _download)


def smollm2(kind: str = "Q4_K_M") -> Path:
    """The model in a float type of the converter, or in any type of `llama-quantize`."""
    path = f"real/{_NAME}-{kind}.gguf"
    if kind in llama_cpp.FLOAT_KINDS:
        return cached(path, lambda file: llama_cpp.convert(smollm2_checkpoint(), file, "--outtype", kind.lower()))
    return cached(path, lambda file: llama_cpp.quantize(smollm2("BF16"), file, kind))


def _download(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    snapshot_download(f"HuggingFaceTB/{_NAME}", local_dir=folder, allow_patterns=wanted, ignore_patterns="*/*")
    shutil.rmtree(folder / ".cache")
    with (folder / "model.safetensors").open("rb") as weights:
        if (found := hashlib.file_digest(weights, "sha256").hexdigest()) != _WEIGHTS_SHA256:
            raise RuntimeError(f"The weights of {_NAME} have the SHA-256 {found}, not {_WEIGHTS_SHA256}")


if __name__ == "__main__":
    print(smollm2())
