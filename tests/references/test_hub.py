"""The real `huggingface_hub` against a Hub of our own."""

import os

import pytest
from huggingface_hub import constants, hf_hub_download

from gguf_core import header
from gguf_core.errors import GGUFError, HubError
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.references import HubOptions, Source, find_model, is_gguf_reference
from tests.support import model_file
from tests.support.folders import split_parts


@pytest.fixture
def other():
    return model_file("qwen2", "Q4_K_M")


def fetch(reference, **options):
    return find_model(reference, HubOptions(**options)).download()


@pytest.mark.parametrize("companion", [None, "projector", "sidecar"])
def test_only_what_is_wanted_is_downloaded(companion, hub, samples):
    files = {f"m-{quant}.gguf": samples.model for quant in ("Q8_0", "Q4_K_M", "Q2_K")}
    files |= dict.fromkeys(["mmproj-F16.gguf", "mmproj-Q8_0.gguf"], samples.projector())
    hub.publish("org/repo", files | {"MTP/mtp-m-Q4_0.gguf": samples.sidecar, "config.json": b"{}"})
    source = find_model("org/repo")
    projector = Source(*source.projectors(bool), source.store) if companion == "projector" else None
    model = source.download(projector, sidecar=companion == "sidecar")
    extra = {"projector": ["mmproj-F16.gguf"], "sidecar": ["MTP/mtp-m-Q4_0.gguf"], None: []}[companion]
    assert hub.downloads == ["m-Q4_K_M.gguf", *extra]
    assert not {"m-Q8_0.gguf", "m-Q2_K.gguf"} & {name for name, _, _ in hub.ranges}
    local = find_model(model.path)
    companions = local.projectors(bool) + local.sidecars()
    assert [str(file.path.relative_to(model.path.parent)) for file in companions] == extra


def test_a_later_part_brings_all_parts_once(hub, small):
    parts = split_parts("Q4_K_M/m [é]-Q4_K_M")
    hub.publish("org/repo", parts | {"m-Q8_0.gguf": small})
    model = fetch(f"org/repo/{list(parts)[1]}")
    assert hub.downloads == list(parts)
    assert [part.read_bytes() for part in model.parts] == [part.read_bytes() for part in parts.values()]
    hub.forget()
    assert fetch("org/repo:Q4_K_M").parts == model.parts
    assert "storage" not in hub.requests


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_plan_is_made_from_ranges(honours_ranges, hub, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_RANGE", 1000)
    path = model_file("llama", "Q4_K_M")  # whose config needs the values of rope_freqs
    hub.publish("org/repo", {"m.gguf": path})
    hub.honours_ranges = honours_ranges
    remote, local = find_model("org/repo").model, open_model(path)
    assert (remote.digest, plan_model(remote).config) == (local.digest, plan_model(local).config)
    assert sum(stop - start for _, start, stop in hub.ranges) < path.stat().st_size / 10
    assert not hub.downloads
    assert not hub.cache.exists()


def test_revisions(hub, small, other):
    first = hub.publish("org/repo", {"m.gguf": small})
    hub.publish("org/repo", {"m.gguf": other})
    hub.publish("org/repo", {"m.gguf": small}, branch="refs/pr/1")
    expected = {None: "qwen2", first: "qwen3", "refs/pr/1": "qwen3"}
    for offline in (False, True):
        found = {name: fetch("org/repo", revision=name, offline=offline) for name in expected}
        assert {name: model.metadata["general.architecture"] for name, model in found.items()} == expected
    with pytest.raises(HubError, match="no revision 'v9'"):
        fetch("org/repo", revision="v9")


@pytest.mark.parametrize(("gated", "cause"), [(False, "If it is private"), (True, "is gated")])
def test_tokens(gated, cause, hub, small):
    hub.publish("org/repo", {"m-Q8_0.gguf": small}, token="hf_right", gated=gated)
    for token in (None, "hf_wrong"):
        with pytest.raises(HubError, match=f"{cause}.*--hf-token"):
            fetch("org/repo:Q8_0", token=token)
    assert fetch("org/repo:Q8_0", token="hf_right").path.is_file()
    assert hub.tokens_at_storage == {None}


def test_a_download_folder(hub, small, tmp_path):
    hub.publish("org/repo", {"m.gguf": small})
    path = fetch("org/repo", cache_dir=str(tmp_path / "here")).path
    assert path.is_relative_to(tmp_path / "here")
    assert not hub.cache.exists()
    assert fetch("org/repo", cache_dir=str(tmp_path / "here"), offline=True).path == path


def test_a_repository_that_was_renamed(hub, small):
    hub.publish("org/new", {"m.gguf": small})
    hub.renamed["org/old"] = "org/new"
    assert fetch("org/old").digest == open_model(small).digest


def test_a_file_that_the_repository_lacks(hub, small):
    hub.publish("org/repo", {"Q8_0/m.gguf": small})
    with pytest.raises(GGUFError, match=r"no such file\. It has Q8_0/m\.gguf"):
        fetch("org/repo/Q4_0/m.gguf")


@pytest.mark.parametrize("trouble", ["switched off", "down", 429, 503])
def test_a_cached_model_starts_without_the_hub(trouble, hub, small, monkeypatch):
    hub.publish("org/repo", {"m-Q8_0.gguf": small, "m-Q4_K_M.gguf": small})
    path = fetch("org/repo:Q8_0").path
    hub.forget()
    if trouble == "switched off":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif trouble == "down":
        hub.stop()
    else:
        hub.faults = [("info", trouble)] * 20
    for reference in ("org/repo", "org/repo:Q8_0", "org/repo/m-Q8_0.gguf"):
        assert is_gguf_reference(reference)
        assert fetch(reference).path == path
    with pytest.raises(GGUFError, match="Choose among Q8_0"):
        fetch("org/repo:Q4_K_M")
    with pytest.raises(
        HubError, match={"switched off": "HF_HUB_OFFLINE", "down": "reached"}.get(trouble, f"{trouble}")
    ):
        fetch("org/uncached:Q8_0")
    assert set(hub.requests) == ({"info"} if isinstance(trouble, int) else set())


def test_an_update_that_fails_leaves_the_cached_model(hub, small, other):
    hub.publish("org/repo", {"m.gguf": small})
    path = fetch("org/repo").path
    hub.publish("org/repo", {"m.gguf": other})
    source = find_model("org/repo")
    hub.faults = [("storage", 403)]
    with pytest.raises(HubError, match="403"):
        source.download()
    assert fetch("org/repo", offline=True).path == path


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_cache_is_not_updated(hub, small, other):
    hub.publish("org/repo", {"m.gguf": small})
    path = fetch("org/repo").path
    hub.publish("org/repo", {"m.gguf": other})
    path.parent.chmod(0o555)
    assert fetch("org/repo").path == path
    path.parent.chmod(0o755)


def test_a_failing_hub_does_not_change_the_choice(hub, small):
    hub.publish("org/repo", {"m-Q4_K_M.gguf": small, "m-Q8_0.gguf": small})
    hub.faults = [("storage", 403)]
    with pytest.raises(HubError, match=r"m-Q4_K_M\.gguf: the Hub answered 403"):
        find_model("org/repo")


def test_a_rate_limit_is_waited_out_and_a_dropped_download_resumes(hub, small, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    hub.publish("org/repo", {"m.gguf": small})
    hub.faults = [("tree", 429)]
    source = find_model("org/repo")
    hub.faults = [("storage", "drop")]
    assert source.download().path.read_bytes() == small.read_bytes()
    assert hub.downloads == ["m.gguf"]
    assert hub.ranges[-1][1] > small.stat().st_size / 3


def test_a_cached_checkpoint_costs_no_request(hub):
    hub.publish("org/repo", {"model.safetensors": b"weights"})
    hf_hub_download("org/repo", "model.safetensors")
    hub.forget()
    assert not is_gguf_reference("org/repo")
    assert not hub.requests


def test_an_unknown_repository_is_left_to_vllm_unless_its_name_says_gguf(hub):
    assert not is_gguf_reference("org/typo")
    assert is_gguf_reference("org/typo-GGUF")
