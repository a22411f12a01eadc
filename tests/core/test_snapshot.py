import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import GenerationConfig

from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.overrides import Overrides
from gguf_core.snapshot import build_snapshot, snapshot_plan
from tests.support import FAMILIES, checkpoint, model_file


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("name", FAMILIES)
def test_turns_end_and_sampling_defaults_are_as_in_the_checkpoint(name, tmp_path):
    ours = GenerationConfig.from_pretrained(build_snapshot(open_model(model_file(name)), tmp_path))
    theirs = GenerationConfig.from_pretrained(checkpoint(name))
    assert set(ours.eos_token_id) == set(theirs.eos_token_id)
    assert (ours.temperature, ours.top_k, ours.top_p) == (theirs.temperature, theirs.top_k, theirs.top_p)


def test_a_snapshot_is_shared_only_by_what_vllm_may_compile_alike(tmp_path):
    model = open_model(model_file("qwen3"))
    first = build_snapshot(model, tmp_path)
    assert build_snapshot(open_model(model_file("qwen3")), tmp_path) == first
    assert build_snapshot(open_model(model_file("qwen3", "Q4_K_M")), tmp_path) != first
    assert build_snapshot(model, tmp_path, Overrides(text_config={"rms_norm_eps": 1e-3})) != first


def test_concurrent_starts_leave_one_whole_snapshot(tmp_path):
    model = open_model(model_file("qwen3"))
    with ThreadPoolExecutor(8) as pool:
        (folder,) = set(pool.map(lambda _: build_snapshot(model, tmp_path), range(8)))
    assert list(folder.parent.iterdir()) == [folder]
    assert {"config.json", "generation_config.json", "tokenizer.json"} <= {path.name for path in folder.iterdir()}


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(GGUFError, match="Set VLLM_CACHE_ROOT"):
        build_snapshot(open_model(model_file("qwen3")), tmp_path / "file")


def test_a_file_that_was_replaced_after_the_engine_was_configured(tmp_path):
    path = shutil.copy(model_file("qwen3"), tmp_path / "model.gguf")
    config = read(build_snapshot(open_model(path), tmp_path), "config")
    shutil.copy(model_file("qwen3", "Q4_K_M"), path)
    with pytest.raises(GGUFError, match="not the file that the engine was configured from"):
        snapshot_plan(config["quantization_config"])


def test_our_stop_tokens_head_and_source_survive_the_users_config(tmp_path):
    model = open_model(model_file("qwen3"))
    own = build_snapshot(model, tmp_path)
    changes = {"rms_norm_eps": 0.5, "tie_word_embeddings": False, "quantization_config": {"quant_method": "awq"}}
    overrides = Overrides(read(checkpoint("qwen3"), "config") | changes, {"eos_token_id": 7, "top_k": 3})
    folder = build_snapshot(model, tmp_path, overrides)
    config, generation = read(folder, "config"), read(folder, "generation_config")
    assert (config["rms_norm_eps"], config["tie_word_embeddings"]) == (0.5, True)
    assert config["quantization_config"] == read(own, "config")["quantization_config"]
    assert (generation["top_k"], generation["temperature"]) == (3, 0.6)
    assert generation["eos_token_id"] == [*read(own, "generation_config")["eos_token_id"], 7]


def test_a_snapshot_is_built_without_heavy_imports(tmp_path):
    script = (
        "import pathlib, sys, gguf_core.plugin, gguf_core.files as files, gguf_core.snapshot as snapshot;"
        "snapshot.build_snapshot(files.open_model(sys.argv[1]), pathlib.Path(sys.argv[2])); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, model_file("qwen35"), tmp_path], text=True).split()
    assert "gguf_core.families.qwen35" in modules
    assert not {"torch", "vllm", "transformers", "gguf"} & set(modules)
