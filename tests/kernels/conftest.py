"""The places where kernels run. With TRITON_INTERPRET=1, "cpu" means the packed layout in Triton's interpreter."""

import dataclasses

import pytest
import torch

from gguf_kernels import device as device_module

GPU = pytest.mark.gpu


@pytest.fixture
def pretend(monkeypatch):
    """Change what the kernels believe of the card."""

    def change(**properties):
        describe = device_module._describe
        monkeypatch.setattr(device_module, "_describe", lambda at: dataclasses.replace(describe(at), **properties))
        device_module.card_of.cache_clear()

    yield change
    device_module.card_of.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU), pytest.param("portable", marks=GPU)])
def device(request, pretend):
    if request.param == "portable":
        pretend(capability=None)
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """`torch.empty` gives NaN, so that an element which no kernel wrote cannot pass."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
