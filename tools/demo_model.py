"""Small real models, from their publisher, through llama.cpp's own tools. As a script, prints the demo's path."""

import hashlib
import shutil
from pathlib import Path

from tools import llama_cpp
from tools.cache import cached

_SMOLLM2, _SMOLVLM = "SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct"
_GPT2 = "gpt2"
_WEIGHTS_SHA256 = {
    _GPT2: "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707",
    _SMOLLM2: "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    _SMOLVLM: "74dea5904032e5ae99a2e0eef5179e6ac0f1dedc3ab0c7c2a5d4d387c843203e",
}


def smollm2_checkpoint() -> Path:
    return _checkpoint(_SMOLLM2)


def smolvlm_checkpoint() -> Path:
    return _checkpoint(_SMOLVLM)


def smollm2(kind: str = "Q4_K_M") -> Path:
    """The model in a float type of the converter, or in any type of `llama-quantize`."""
    path = f"real/{_SMOLLM2}-{kind}.gguf"
    if kind in llama_cpp.FLOAT_KINDS:
        return cached(path, lambda file: llama_cpp.convert(smollm2_checkpoint(), file, "--outtype", kind.lower()))
    return cached(path, lambda file: llama_cpp.quantize(smollm2("BF16"), file, kind))


def smolvlm(kind: str = "Q8_0") -> Path:
    """The model, with its projector in Q8_0 beside it. Only other types need `llama-quantize` to be built."""

    def convert(file: Path, *flags: str) -> None:
        llama_cpp.convert(smolvlm_checkpoint(), file, "--outtype", "q8_0", *flags)

    folder = f"real/{_SMOLVLM}-GGUF"
    cached(f"{folder}/mmproj-{_SMOLVLM}-Q8_0.gguf", lambda file: convert(file, "--mmproj"))
    path = f"{folder}/{_SMOLVLM}-{kind}.gguf"
    if kind == "Q8_0":
        return cached(path, convert)
    return cached(path, lambda file: llama_cpp.quantize(smolvlm(), file, kind, "--allow-requantize"))


def gpt2_checkpoint() -> Path:
    return _checkpoint(_GPT2)


def gpt2() -> Path:
    """GPT-2 in F32. The converter stops at the attention masks that the published checkpoint holds."""

    def convert(file: Path) -> None:
        from safetensors.torch import load_file, save_file

        weights = Path(shutil.copytree(gpt2_checkpoint(), file.with_name(_GPT2)), "model.safetensors")
        tensors = {name: t.clone() for name, t in load_file(weights).items() if not name.endswith(".attn.bias")}
        save_file(tensors, weights)
        llama_cpp.convert(weights.parent, file, "--outtype", "f32")

    return cached(f"real/{_GPT2}-F32.gguf", convert)


def _checkpoint(name: str) -> Path:
    return cached(f"real/{name}", _download)


def _download(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    name, wanted = folder.name, ["*.json", "*.txt", "model.safetensors"]
    publisher = "openai-community" if name == _GPT2 else "HuggingFaceTB"
    snapshot_download(f"{publisher}/{name}", local_dir=folder, allow_patterns=wanted, ignore_patterns="*/*")
    shutil.rmtree(folder / ".cache")
    with (folder / "model.safetensors").open("rb") as weights:
        if (found := hashlib.file_digest(weights, "sha256").hexdigest()) != _WEIGHTS_SHA256[name]:
            raise RuntimeError(f"The weights of {name} have the SHA-256 {found}, not {_WEIGHTS_SHA256[name]}")


if __name__ == "__main__":
    print(smolvlm())
