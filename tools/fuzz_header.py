"""Fuzz the header reader with atheris. It must give a result or our own error, within a second and 1 GiB.

python -m tools.fuzz_header [SECONDS]
"""

import contextlib
import resource
import sys
import tempfile
from pathlib import Path

import atheris
import gguf
import numpy as np

with atheris.instrument_imports(include=["gguf_core"]):
    from gguf_core.errors import GGUFError
    from gguf_core.header import Header, fetch_header, read_header

_MEMORY = 1 << 30


def write_seed(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(8)
    writer.add_array("words", ["a", "", "é"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float32("number", 1.5)
    writer.add_tensor("floats", np.ones((2, 3), np.float32))
    writer.add_tensor("blocks", np.zeros((2, 18), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_both_ways(path: Path, data: bytes) -> None:
    """As a local file and as one on the Hub, which must agree."""
    path.write_bytes(data)
    headers: list[Header] = []
    with contextlib.suppress(GGUFError):
        headers.append(read_header(path))
    with contextlib.suppress(GGUFError):
        headers.append(fetch_header(path, len(data), lambda offset, length: data[offset : offset + length]))
    if headers:
        local, remote = headers
        assert (local.tensors, repr(dict(local.metadata))) == (remote.tensors, repr(dict(remote.metadata)))
        assert all(tensor.offset + tensor.nbytes <= len(data) for tensor in local.tensors.values())


def main() -> None:
    seconds = int(sys.argv[1]) if sys.argv[1:] else 600
    folder = Path(tempfile.mkdtemp(prefix="fuzz-header-"))
    (corpus := folder / "corpus").mkdir()
    write_seed(corpus / "seed")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    flags = [
        f"-max_total_time={seconds}",
        "-timeout=1",
        f"-rss_limit_mb={_MEMORY >> 20}",
        f"-artifact_prefix={folder}/",
    ]
    atheris.Setup([sys.argv[0], str(corpus), *flags], lambda data: read_both_ways(folder / "input", data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
