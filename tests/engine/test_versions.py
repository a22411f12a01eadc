"""Which releases of vLLM serve a GGUF. `tests/product/test_other_models.py` runs real ones that do not."""

import tomllib

import pytest

from gguf_core.engine import versions
from gguf_core.errors import GGUFError
from tests.engine.running import REPOSITORY
from tests.support import checkpoint, model_file


@pytest.mark.parametrize(("release", "supported"), [
    ((0, 31, 9), False),
    ((0, 32, 0), True),
    ((0, 36, 1, "rc1", "dev12", "g0123abc"), True),
    ((0, 37, 0), False),
    ((1, 33, 0), False),
    ((0, 0, "dev"), False),  # a source tree that was not built
], ids=str)  # fmt: skip
def test_the_range_and_the_way_past_it(release, supported, monkeypatch):
    monkeypatch.setattr(versions, "__version_tuple__", release)
    monkeypatch.delenv("VLLM_GGUF_ALLOW_ANY_VERSION", raising=False)
    assert versions.is_supported() == supported
    monkeypatch.setenv("VLLM_GGUF_ALLOW_ANY_VERSION", "1")
    assert versions.is_supported()


def test_the_cuda_extra_asks_for_the_same_range():
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["cuda"] == [f"vllm>=0.{versions.OLDEST[1]},<0.{versions.NEWEST[1] + 1}"]


def test_only_a_gguf_is_refused_and_the_hub_is_not_asked(hub):
    file = model_file("qwen3", "Q4_K_M")
    for reference in (file, file.parent, "org/m:Q8_0", "org/m/m.gguf", "org/m-GGUF"):
        with pytest.raises(GGUFError, match=r"on vLLM 0\.32 to 0\.36, and this is vLLM"):
            versions.refuse_if_gguf(str(reference))
    for reference in (checkpoint("qwen3"), "org/m", "gpt2"):
        versions.refuse_if_gguf(str(reference))
    assert not hub.requests
