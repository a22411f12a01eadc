"""Gemma 4's drafter, which is a model of its own. None of this needs an engine."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from gguf_core.engine.reading import checkpoint_tensors
from gguf_core.extensions import GGUFError
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.references import HubOptions, find_model
from gguf_core.snapshot import build_snapshot
from tests.support import Contents, checkpoint, model_file
from tests.support.drafting import choose
from tests.support.folders import fill

NAME = "_gemma4_assistant"


def test_the_file_gives_back_its_checkpoint(tmp_path):
    files = open_model(model_file(NAME))
    ours = dict(pair for weight in plan_model(files).weights.values() for pair in checkpoint_tensors(weight))
    stored = {name: values.float() for name, values in load_file(checkpoint(NAME) / "model.safetensors").items()}
    torch.testing.assert_close(ours, stored, rtol=0, atol=0)

    def settings(folder):
        config = AutoConfig.from_pretrained(folder).to_dict()
        origin = ("_name_or_path", "quantization_config", "bos_token_id", "eos_token_id", "architectures", "dtype")
        parts = (config.pop("text_config"), config)
        return [{key: value for key, value in part.items() if key not in origin} for part in parts]

    assert settings(build_snapshot(files, tmp_path, with_tokenizer=False)) == settings(checkpoint(NAME))


def test_it_is_found_beside_its_model_and_never_taken_for_one(tmp_path):
    fill(tmp_path, {"model.gguf": model_file("gemma4moe"), "MTP/mtp-model.gguf": model_file(NAME)})
    source = find_model(str(tmp_path), HubOptions())
    assert source.model.path == tmp_path / "model.gguf"
    assert choose(source.model.path) == source.sidecars()[0].path == tmp_path / "MTP/mtp-model.gguf"


def test_naming_it_is_enough():
    assert choose(model_file("gemma4moe"), model_file(NAME), method=None) == model_file(NAME)


@pytest.mark.parametrize(("target", "changes", "cause"), [
    ("qwen35", {}, "it drafts for gemma4, not for qwen35"),
    ("gemma4moe", {"embedding_length_out": 2816}, "embedding_length_out is 2816, not 256"),
    ("gemma4moe", {"attention.key_length": 512}, "key_length is 512, not 256"),
])  # fmt: skip
def test_another_models_drafter(target, changes, cause, tmp_path):
    contents = Contents.read(model_file(NAME))
    contents.metadata |= {f"gemma4-assistant.{key}": value for key, value in changes.items()}
    with pytest.raises(GGUFError, match=cause):
        choose(model_file(target), contents.write(tmp_path / "other.gguf"))


def test_a_model_without_one():
    with pytest.raises(GGUFError, match="no sidecar of it was found"):
        choose(model_file("gemma4moe"))
