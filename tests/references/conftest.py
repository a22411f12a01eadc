import pytest

from tests.support import model_file


@pytest.fixture
def small():
    return model_file("qwen3", "Q4_K_M")
