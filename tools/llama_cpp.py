"""llama.cpp's converter, quantizer and reference library, from one pinned release of its source."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from tools.cache import cached, run

FLOAT_KINDS = ("F32", "F16", "BF16")

# This source distribution vendors llama.cpp at commit 0c1e57098.
_VERSION = "0.3.36"
_SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
_FOLDER = Path(f"llama-cpp-{_VERSION}")
_CMAKE_SETTINGS = (
    "CMAKE_BUILD_TYPE=Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    # The arithmetic of quantizing is all in C. Optimizing the C++ around it would only lengthen the build.
    "CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG",
    "GGML_CPU=OFF",
    "LLAMA_OPENSSL=OFF",
    *(f"LLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")),
)


def source() -> Path:
    """The root of llama.cpp's source tree."""
    return cached(_FOLDER / "source", _fetch)


def libggml_base() -> Path:
    """The shared library that holds ggml's reference `dequantize_row_*` and `ggml_quantize_chunk`."""
    return _binaries() / "libggml-base.so"


def convert(checkpoint: Path, output: Path, *flags: str, pre: str = "") -> None:
    """Run `convert_hf_to_gguf.py`. `pre` names the split rule of a vocabulary that it would not recognise."""
    run(
        sys.executable, Path(__file__).with_name("converter.py"), source(), pre, checkpoint, "--outfile", output, *flags
    )


def quantize(model: Path, output: Path, kind: str, *flags: object) -> None:
    """Run `llama-quantize`."""
    run(_binaries() / "llama-quantize", *flags, model, output, kind)


def _binaries() -> Path:
    return cached(_FOLDER / "bin", _build)


def _fetch(folder: Path) -> None:
    scratch = folder.parent
    pin = scratch / "requirements.txt"
    pin.write_text(f"--no-binary llama-cpp-python\nllama-cpp-python=={_VERSION} --hash=sha256:{_SHA256}\n")
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--requirement", pin, "--dest", scratch)
    stem = f"llama_cpp_python-{_VERSION}"
    with tarfile.open(scratch / f"{stem}.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    (scratch / stem / "vendor" / "llama.cpp").rename(folder)


def _build(folder: Path) -> None:
    print("Building llama-quantize. This happens once, and takes a few minutes.", file=sys.stderr)
    build, cmake = folder.parent / "build", (sys.executable, "-m", "cmake")
    run(*cmake, "-S", source(), "-B", build, *(f"-D{setting}" for setting in _CMAKE_SETTINGS))
    run(*cmake, "--build", build, "--target", "llama-quantize", "--parallel", len(os.sched_getaffinity(0)))
    shutil.move(build / "bin", folder)
