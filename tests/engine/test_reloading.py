"""`reload_weights` restores a model whose parameters hold anything, as they do after a sleep of level 2."""

import shutil

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from gguf_core.errors import GGUFError
from tests.engine.running import ON_GPU, best_dtype
from tests.support import model_file

pytestmark = pytest.mark.skipif(ON_GPU, reason="on a GPU, an engine really sleeps")


def reload(model, config, path=None):
    with set_current_vllm_config(config):
        reload_weights(config, model, None, path, True)


def parameter_bytes(model):
    return {name: parameter.data.view(torch.uint8) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen35moe"], ids=["biases", "tied", "experts"])
def test_every_parameter_is_restored_in_place(load, family):
    model, config = load(model_file(family, "Q4_K_M"), dtype=best_dtype(family))
    before = parameter_bytes(model)
    expected = {name: data.clone() for name, data in before.items()}
    for data in before.values():
        data.fill_(0xFF)
    reload(model, config)
    after = parameter_bytes(model)
    torch.testing.assert_close(after, expected, rtol=0, atol=0)
    packed = [name for name, parameter in model.named_parameters() if parameter.dtype == torch.uint8]
    assert [after[name].data_ptr() for name in packed] == [before[name].data_ptr() for name in packed]


def test_other_weights_are_refused(load, tmp_path):
    path = shutil.copy(model_file("qwen3", "Q4_K_M"), tmp_path / "model.gguf")
    model, config = load(path)
    with pytest.raises(GGUFError, match="can reload only its own file"):
        reload(model, config, str(model_file("qwen3")))
    reload(model, config)
    shutil.copy(model_file("qwen3"), path)
    with pytest.raises(GGUFError, match="not the file that the engine was configured from"):
        reload(model, config)
