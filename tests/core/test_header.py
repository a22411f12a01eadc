import struct

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.ggml_types import TYPES
from gguf_core.header import fetch_header, read_header, surely_pairs
from gguf_core.plan import plan_model
from tests.support import Contents, Tensor, model_file

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture(scope="module")
def original():
    return model_file("qwen3", "Q4_K_M").read_bytes()


def refusal_of(data, folder):
    path = folder / "model.gguf"
    path.write_bytes(data)
    with pytest.raises(GGUFError) as error:
        read_header(path)
    assert str(error.value).startswith(f"{path}: ")
    return str(error.value)


def with_type(data, tensor, type_id):
    position = data.index(tensor.encode()) + len(tensor) + 4 + 2 * 8  # past the rank and two dimensions
    return data[:position] + struct.pack("<I", type_id) + data[position + 4 :]


_WORDS = st.text("a▁ \0", max_size=3) | st.sampled_from(["a" * size for size in (30, 32, 254, 256, 286, 8190)])


@settings(seeded, max_examples=300)
@given(pairs=st.lists(st.tuples(_WORDS, st.sampled_from([" ", " ", " ", ""]), _WORDS), min_size=1, max_size=3))
def test_strings_are_only_taken_for_pairs_if_they_are(pairs, tmp_path):
    lines = ["".join(parts) for parts in pairs]
    metadata = read_header(Contents({"merges": lines}, {}).write(tmp_path / "merges.gguf")).metadata
    if surely_pairs(metadata, "merges"):
        assert all(" " in line[1:] for line in lines)
    else:
        assert not all(len(line.split(" ")) == 2 == len(line.split()) and "\0" not in line for line in lines)


def test_the_table_of_types_agrees_with_the_gguf_package():
    known = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    ours = {kind.id: (kind.name, kind.block_values, kind.block_bytes) for kind in TYPES.values() if kind.name != "Q2_0"}
    assert ours.items() <= known.items()


def test_the_header_agrees_with_the_gguf_package():
    assert_agrees(read_header(model_file("qwen3moe", "Q4_K_M")))


def assert_agrees(header):
    reader = gguf.GGUFReader(header.path)
    assert dict(header.metadata) == {k: v.contents() for k, v in reader.fields.items() if not k.startswith("GGUF.")}
    assert [(t.name, t.shape, t.type.id, t.offset, t.nbytes) for t in header.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type, t.data_offset, t.n_bytes) for t in reader.tensors
    ]


def test_another_alignment(tmp_path):
    contents = Contents.read(model_file("qwen3", "Q4_K_M"))
    contents.metadata["general.alignment"] = 4096
    copy = Contents.read(contents.write(tmp_path / "aligned.gguf"))
    assert all((copy.tensors[name].data == tensor.data).all() for name, tensor in contents.tensors.items())


@pytest.mark.parametrize(("data", "cause"), [
    (b"", "it is empty"),
    (b"<!DOCTYPE html>", "not a GGUF file"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
    (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "cut short or damaged"),
])  # fmt: skip
def test_files_that_are_something_else(data, cause, tmp_path):
    assert cause in refusal_of(data, tmp_path)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(GGUFError, match="No such file"):
        read_header(tmp_path / "absent.gguf")
    with pytest.raises(GGUFError, match="not a file"):
        read_header(tmp_path)


def test_an_unknown_type_is_refused_by_name(original, tmp_path):
    message = refusal_of(with_type(original, "blk.0.attn_q.weight", 43), tmp_path)
    assert "'blk.0.attn_q.weight' has type 43" in message


def test_a_type_whose_size_does_not_fit_the_offsets_is_refused_by_name(original, tmp_path):
    message = refusal_of(with_type(original, "blk.0.attn_q.weight", 42), tmp_path)
    assert "'blk.0.attn_q.weight' takes" in message
    assert "Q2_0" in message


@seeded
@given(length=st.integers(4, 40_000) | st.integers(-500_000, -1))
def test_a_download_cut_anywhere_is_refused(original, tmp_path, length):
    assert "cut short" in refusal_of(original[:length], tmp_path)


@seeded
@given(data=st.data())
def test_a_changed_byte_is_harmless_or_refused_in_our_own_words(original, tmp_path, data):
    first_tensor = original.index(b"token_embd.weight")
    position = data.draw(st.integers(0, 1200) | st.integers(first_tensor, first_tensor + 1200))
    path = tmp_path / "model.gguf"
    path.write_bytes(original[:position] + data.draw(st.binary(min_size=1, max_size=1)) + original[position + 1 :])
    try:
        assert len(plan_model(open_model(path)).weights) == 24
    except GGUFError as error:
        assert str(error).startswith(f"{path}: ")


def text(value):
    return struct.pack("<Q", len(value)) + value


@pytest.mark.parametrize(("body", "cause"), [
    (text(b"k" * 2000), "a name is longer"),
    (text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9, "nested more than"),
    (text(b"k") + struct.pack("<IIQ", 9, 9, 70_000), "keys, tensors and nested values"),
    (text(b"k") + struct.pack("<IIQ", 9, 0, 5 << 20), "entries"),
    (text(b"k") + struct.pack("<IIQQ", 9, 8, 2, 2**63), "cut short or damaged"),
], ids=lambda value: value if isinstance(value, str) else "")  # fmt: skip
def test_the_limits_of_a_header(body, cause, tmp_path):
    assert cause in refusal_of(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + body + bytes(6 << 20), tmp_path)


_scalars = [st.integers(-(2**31), 2**31 - 1), st.booleans(), st.floats(width=32, allow_nan=False), st.text(min_size=1)]
_values = st.one_of(*_scalars, *(st.lists(scalar, min_size=1, max_size=5) for scalar in _scalars))
_kinds = st.sampled_from([kind for kind in TYPES.values() if kind.name != "Q2_0"])
_names = st.text("abc._é", min_size=1, max_size=9)


@settings(seeded, max_examples=60)
@given(
    metadata=st.dictionaries(_names, _values, max_size=5),
    layouts=st.dictionaries(_names, st.tuples(_kinds, st.lists(st.integers(1, 3), min_size=1, max_size=4)), max_size=4),
    alignment=st.sampled_from([8, 32, 512]),
)
def test_any_valid_file_reads_as_in_the_gguf_package_whole_or_by_range(tmp_path, metadata, layouts, alignment):
    tensors = {
        name: Tensor(kind.id, (*rows, blocks * kind.block_values), np.zeros((*rows, blocks * kind.block_bytes), "u1"))
        for name, (kind, (*rows, blocks)) in layouts.items()
    }
    path = Contents(metadata | {"general.alignment": alignment}, tensors).write(tmp_path / "valid.gguf")
    data = path.read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gguf_core.header._FIRST_RANGE", 16)
        assert_agrees(fetch_header(path, len(data), lambda offset, length: data[offset : offset + length]))
    assert_agrees(read_header(path))
