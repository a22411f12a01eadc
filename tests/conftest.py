import contextlib
import logging
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    from tests.support.folders import Samples

    return Samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub and an empty cache, which this process and its children use. The user's token stays unread."""
    from huggingface_hub import constants

    from tests.support.hub import Hub

    hub = Hub()
    hub.cache = tmp_path / "hub-cache"
    for name, value in {"HF_HUB_CACHE": str(hub.cache), "HF_TOKEN_PATH": str(tmp_path / "no-token")}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1,localhost"}.items():
        monkeypatch.setenv(name, value)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield hub
    hub.stop()


@pytest.fixture
def log(caplog):
    """What our packages log. Once vLLM is imported, its logger no longer passes records on to the root."""
    with contextlib.ExitStack() as stack:
        for package in ("gguf_core", "gguf_mtp", "gguf_vision"):
            logger = logging.getLogger(f"vllm.{package}")
            logger.addHandler(caplog.handler)
            stack.callback(logger.removeHandler, caplog.handler)
            stack.enter_context(caplog.at_level(logging.INFO, logger.name))
        yield caplog


@pytest.fixture(params=["folder", "hub"])
def place(request, tmp_path):
    """Puts files into a folder or a Hub repository, and returns its reference: one rule holds for both."""
    from tests.support.folders import fill

    def place(files):
        if request.param == "folder":
            return fill(tmp_path / "mes modèles", files)
        request.getfixturevalue("hub").publish("org/repo", files)
        return Path("org/repo")

    return place
