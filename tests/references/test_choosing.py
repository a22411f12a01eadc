"""Which file a reference means. Tests that take `place` run on a folder and on the Hub."""

import shutil
import struct

import pytest

from gguf_core.errors import GGUFError
from gguf_core.plan import plan_model
from gguf_core.references import TOKENIZER_FILES, Role, find_model, is_gguf_reference
from tests.support import Contents, checkpoint, model_file
from tests.support.folders import fill, split_parts

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def chosen(top, tag=""):
    assert is_gguf_reference(f"{top}{tag}")
    return find_model(f"{top}{tag}").model.path.relative_to(top).as_posix()


def refusal_of(reference):
    with pytest.raises(GGUFError) as error:
        find_model(reference)
    return str(error.value)


@pytest.mark.parametrize("quants", [
    "Q4_K_M Q4_K_S UD-Q4_K_M Q4_K_L Q8_0 BF16",
    "Q4_K_L Q4_0 Q5_K_M",
    "UD-Q4_K_XL IQ4_XS Q6_K",
    "Q4_0 Q3_K_M Q8_0",
    "Q5_K_M Q3_K_M",
    "Q8_0 BF16 F32",
    "F16 F32",
])  # fmt: skip
def test_the_nearest_to_q4_k_m_is_taken_and_logged(quants, place, small, log):
    top = place({f"m-{quant}.gguf": small for quant in quants.split()})
    assert chosen(top) == f"m-{quants.split()[0]}.gguf"
    assert f"Chose m-{quants.split()[0]}.gguf" in log.text


def test_tags(place, small):
    names = ["m.q4_k_m.gguf", "m-Q4_K_S.GGUF", "m-UD-Q4_K_XL.gguf", "m-BF16.gguf", "IQ2_M/m.gguf", "m-Q8_0-tiny.gguf"]
    top = place(dict.fromkeys([*names, "m-UD-Q4_K_S.gguf"], small))
    for tag, name in zip(["Q4_K_M", "q4_k_s", "UD-Q4_K_XL", "bf16", "IQ2_M", "tiny"], names, strict=True):
        assert chosen(top, f":{tag}") == name
    assert chosen(top, ":Q4_K_XL") == "m-UD-Q4_K_XL.gguf"
    for tag in ("Q4_K", "F16", "Q2_M"):
        assert "BF16, IQ2_M, Q4_K_M, Q4_K_S, Q8_0, UD-Q4_K_S, UD-Q4_K_XL" in refusal_of(f"{top}:{tag}")


def test_companions_are_never_the_model(place, samples):
    top = place({
        "m-BF16.gguf": samples.model,
        "mmproj-BF16.gguf": samples.projector(),
        "m-Q4_0.gguf": samples.model,
        "mtp-m-Q4_0.gguf": samples.sidecar,
        "MTP/m-Q4_K_M.gguf": samples.sidecar,
        "dflash-m-Q4_0.gguf": samples.model,
        "m-draft-Q4_0.gguf": samples.other("eagle3", {"general.architecture": "eagle3"}),
        "m-imatrix.gguf": samples.other("imatrix", {"general.type": "imatrix"}),
    })  # fmt: skip
    assert (chosen(top, ":BF16"), chosen(top, ":Q4_0"), chosen(top)) == ("m-BF16.gguf", "m-Q4_0.gguf", "m-Q4_0.gguf")
    assert find_model(f"{top}:Q4_0", role=Role.SIDECAR).model.path.name == "mtp-m-Q4_0.gguf"


def test_the_header_says_what_is_a_whole_model(place, samples):
    top = place(dict.fromkeys(["m-IQ3_S-mtp.gguf", "m-MTP-IQ4_XS.gguf", "m-imatrix-Q8_0.gguf"], samples.with_mtp))
    assert chosen(top) == "m-MTP-IQ4_XS.gguf"
    assert (chosen(top, ":IQ3_S"), chosen(top, ":Q8_0")) == ("m-IQ3_S-mtp.gguf", "m-imatrix-Q8_0.gguf")


def test_several_models_are_listed(place, small):
    top = place(dict.fromkeys(["Llama-3.3-Q4_K_M.gguf", "Llama-3-Q4_K_M.gguf", "Llama-3-Q8_0.gguf"], small))
    for tag in ("", ":Q4_K_M"):
        assert "several models here: Llama-3-Q4_K_M.gguf, Llama-3.3-Q4_K_M.gguf" in refusal_of(f"{top}{tag}")
    assert chosen(top, ":Q8_0") == "Llama-3-Q8_0.gguf"


def test_a_split_model_in_a_subfolder(place, small):
    parts = split_parts("m-Q4_K_M/m-Q4_K_M")
    top = place(parts | {"m-Q8_0.gguf": small})
    for reference in (top, f"{top}:Q4_K_M", top / list(parts)[-1]):
        model = find_model(reference).model
        assert model.parts == tuple(top / name for name in parts)
        assert not plan_model(model).config["tie_word_embeddings"]


def test_a_file_that_is_offered_whole_and_in_parts(place, small):
    assert chosen(place(split_parts("m-Q4_K_M") | {"m-Q4_K_M.gguf": small})) == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("index", [0, 2])
def test_a_missing_part_is_named(index, place):
    parts = split_parts("m-Q4_K_M")
    del parts[missing := list(parts)[index]]
    assert f"{missing}: part {index + 1} of" in refusal_of(place(parts))


def test_a_part_of_another_model(place, tmp_path):
    parts = split_parts("m")
    name = list(parts)[1]
    foreign = Contents.read(parts[name])
    foreign.metadata["split.count"] += 1
    assert f"{name}: this is not part 2" in refusal_of(place(parts | {name: foreign.write(tmp_path / "foreign")}))


def test_litter_and_unfinished_downloads_are_passed_over(place, small, log):
    data = small.read_bytes()
    top = place({
        "m-Q8_0.gguf": small,
        "._m-Q8_0.gguf": b"\0\5\26\7",
        ".cache/huggingface/m-Q4_K_M.gguf": small,
        "m-Q4_K_S.gguf.part": data[:9000],
        "m-Q4_K_M.gguf": data[:-1234],
        "m-Q5_K_M.gguf": LFS_POINTER,
        "config.json": b"{}",
        "tokenizer.json": b"{}",
    })  # fmt: skip
    assert chosen(top) == "m-Q8_0.gguf"
    assert "m-Q4_K_M.gguf: the file is cut short: 1,234 bytes are missing" in log.text
    assert "1,234 bytes are missing" in refusal_of(f"{top}:Q4_K_M")
    assert "git lfs pull" in refusal_of(f"{top}:Q5_K_M")
    assert not is_gguf_reference(top, unless=TOKENIZER_FILES)


def test_a_file_that_aria2_has_only_made_room_for(small, tmp_path):
    assert "aria2 has not finished" in refusal_of(fill(tmp_path, {"m.gguf": small, "m.gguf.aria2": b""}))


@pytest.mark.parametrize("weights", ["model-00001-of-00002.safetensors", "pytorch_model.bin"])
def test_a_checkpoint_wins_unless_a_gguf_is_asked_for(weights, place, small):
    top = place({weights: b"", "m-Q8_0.gguf": small})
    assert not is_gguf_reference(top)
    assert is_gguf_reference(top, unless=None)
    assert is_gguf_reference(top / "m-Q8_0.gguf")
    assert chosen(top, ":Q8_0") == "m-Q8_0.gguf"


def test_a_place_without_a_gguf(place):
    top = place({"config.json": b"{}"})
    assert not is_gguf_reference(top)
    assert "no GGUF model here" in refusal_of(f"{top}:Q4_K_M")


@pytest.mark.parametrize(("metadata", "cause"), [
    ({"general.architecture": "clip"}, "projector (mmproj), not a model"),
    ({"general.architecture": "llama", "general.type": "adapter"}, "LoRA adapter"),
    ({"general.type": "imatrix"}, "importance matrix"),
    ({"general.architecture": "dflash"}, "a drafter"),
])  # fmt: skip
def test_other_files_given_as_the_model(metadata, cause, place, samples):
    top = place({"x.gguf": samples.other(cause, metadata)})
    assert cause in refusal_of(top / "x.gguf")
    assert cause in refusal_of(top)


def test_a_sidecar_and_a_web_page_given_as_the_model(place, samples):
    top = place({"a.gguf": samples.sidecar, "b.gguf": b"\n<!DOCTYPE html>", "c.gguf": b""})
    assert "an MTP sidecar, not a model" in refusal_of(top / "a.gguf")
    assert "saved web page" in refusal_of(top / "b.gguf")
    assert "it is empty" in refusal_of(top / "c.gguf")


def test_version_2_and_another_alignment(place, small, tmp_path):
    contents = Contents.read(small)
    contents.metadata["general.alignment"] = 256
    data = contents.write(tmp_path / "aligned").read_bytes()
    model = find_model(place({"m.gguf": b"GGUF" + struct.pack("<I", 2) + data[8:]})).model
    assert all(tensor.read() == contents.tensors[name].data.tobytes() for name, tensor in model.tensors.items())


def test_blobs_the_home_folder_and_a_folder_that_is_read_only(small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    blobs = fill(tmp_path / "blobs", {"sha256-01": small, "sha256-02": b"{}"})
    blobs.chmod(0o555)
    for reference in ("~/blobs", "~/blobs/sha256-01"):
        assert is_gguf_reference(reference)
        assert find_model(reference).model.path == blobs / "sha256-01"
    assert len(list(blobs.iterdir())) == 2
    blobs.chmod(0o755)


def test_what_is_on_this_machine_wins_over_the_hub(hub, small, tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, {"org/repo/m-Q8_0.gguf": small}))
    shutil.copy(small, "org/odd:Q8_0")
    assert find_model("org/repo:Q8_0").model.path == tmp_path / "org/repo/m-Q8_0.gguf"
    assert find_model("org/odd:Q8_0").model.path == tmp_path / "org/odd:Q8_0"
    for misspelt in ("org/repo/typo.gguf", "models/typo.gguf"):
        assert "No such file" in refusal_of(misspelt)
    assert "this is not a folder" in refusal_of("/no/such/folder:Q8_0")
    assert "a URL cannot be served" in refusal_of(f"{hub.url}/org/repo/m.gguf")
    assert not any(map(is_gguf_reference, ["gpt2", "s3://bucket/model", "llama3:8b", "/no/such/folder"]))
    assert not hub.requests


def test_what_counts_as_a_gguf_reference(tmp_path):
    blob = shutil.copy(model_file("qwen3", "Q4_K_M"), tmp_path / "sha256-0123")
    (folder := tmp_path / "checkpoint.gguf").mkdir()
    assert is_gguf_reference(blob)
    assert is_gguf_reference(tmp_path / "misspelt.GGUF")
    for other in (folder, checkpoint("qwen3"), checkpoint("qwen3") / "model.safetensors", "gpt2"):
        assert not is_gguf_reference(other)
