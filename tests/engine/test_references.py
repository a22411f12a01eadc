"""Folders and Hub references as vLLM's arguments."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from gguf_core import cli
from tests.engine.running import ENVIRONMENT, serve
from tests.support import checkpoint, model_file, smollm2, smollm2_checkpoint
from tests.support.folders import fill
from tools.cache import cached, run


def file_of(config):
    return Path(config.model_config.hf_config.quantization_config["file"])


def test_a_folder_with_the_original_config_and_tokenizer(configure, tmp_path):
    originals = {path.name: path for path in checkpoint("qwen3").glob("*.json")}
    folder = fill(tmp_path, originals | {f"m-{kind}.gguf": model_file("qwen3", kind) for kind in ("F32", "Q4_K_M")})
    config = configure(folder, tokenizer=str(folder))
    assert (file_of(config), config.model_config.tokenizer) == (folder / "m-Q4_K_M.gguf", str(folder))
    fill(folder, {"model.safetensors": checkpoint("qwen3") / "model.safetensors"})
    assert configure(folder).model_config.quantization is None
    assert file_of(configure(folder, load_format="gguf")).name == "m-Q4_K_M.gguf"
    assert file_of(configure(f"{folder}:F32")).name == "m-F32.gguf"


def test_the_hubs_flags_and_an_offline_start_from_what_prepare_left(configure, hub, samples, monkeypatch, capsys):
    files = {"m-Q8_0.gguf": samples.model, "mmproj.gguf": samples.projector(), "mtp-m.gguf": samples.sidecar}
    hub.publish("org/m-GGUF", files, branch="v2", token="hf_right")
    flags = {"revision": "v2", "hf_token": "hf_right", "download_dir": str(hub.cache.with_name("elsewhere"))}
    config = configure("org/m-GGUF:Q8_0", language_model_only=True, **flags)
    assert (config.model_config.served_model_name, hub.downloads) == ("org/m-GGUF:Q8_0", ["m-Q8_0.gguf"])
    assert file_of(config).is_relative_to(flags["download_dir"])
    config = configure("org/m-GGUF", **flags)
    assert config.model_config.is_multimodal_model
    assert hub.downloads == ["m-Q8_0.gguf", "mmproj.gguf"]

    capsys.readouterr()
    cli.main(["prepare", "org/m-GGUF", *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())])
    assert capsys.readouterr().out.splitlines()[-1] == config.model_config.model
    hub.forget()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for reference in ("org/m-GGUF", "org/m-GGUF:Q8_0", "org/m-GGUF/m-Q8_0.gguf"):
        assert configure(reference, **flags).model_config.model == config.model_config.model
    assert not hub.requests


def test_asking_for_mtp_downloads_the_sidecar(hub, samples):
    from vllm.engine.arg_utils import EngineArgs

    from gguf_core.engine.arguments import fetch_model

    hub.publish("org/repo", {"m.gguf": samples.model, "MTP/mtp-m.gguf": samples.sidecar})
    fetch_model(EngineArgs(model="org/repo/m.gguf", speculative_config={"method": "mtp", "num_speculative_tokens": 1}))
    assert hub.downloads == ["m.gguf", "MTP/mtp-m.gguf"]


@pytest.mark.parametrize("variable", [None, "XDG_CACHE_HOME", "VLLM_CACHE_ROOT"])
def test_the_command_uses_vllms_cache(variable, monkeypatch):
    from vllm import envs

    for name in ("XDG_CACHE_HOME", "VLLM_CACHE_ROOT"):
        monkeypatch.setenv(name, "~/place") if name == variable else monkeypatch.delenv(name, raising=False)
    assert str(cli.cache_root()) == envs.environment_variables["VLLM_CACHE_ROOT"]()


@pytest.mark.parametrize("shown", [True, False])
def test_the_progress_bar(shown, load, capsys):
    load(model_file("qwen3", "Q4_K_M"), use_tqdm_on_load=shown)
    assert ("Loading GGUF weights: 100%" in capsys.readouterr().err) == shown


@pytest.mark.slow
def test_a_quant_and_a_tokenizer_from_two_repositories(hub, tmp_path):
    """As vllm-gguf-plugin is used. The revision is one that the tokenizer's repository lacks."""
    original = smollm2_checkpoint()
    hub.publish("org/m", {path.name: path for path in original.glob("*.json")})
    hub.publish("org/m-GGUF", {"m-Q4_K_M.gguf": smollm2(), "m-Q8_0.gguf": b"never read"}, branch="v2")
    with serve("org/m-GGUF:Q4_K_M", tmp_path, {"HF_HUB_OFFLINE": "0"}, tokenizer="org/m", revision="v2") as server:
        reply = server.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
    assert {"m-Q4_K_M.gguf", "tokenizer.json"} <= set(hub.downloads)
    assert "m-Q8_0.gguf" not in hub.downloads


_WITH_BOTH_PLUGINS = """
import importlib, json, sys
from vllm.engine.arg_utils import EngineArgs
for name in sys.argv[2:]:
    importlib.import_module(name).register()
messages = []
for method in (EngineArgs.create_engine_config, EngineArgs.create_model_config):
    try:
        method(EngineArgs(model=sys.argv[1]))
    except ValueError as error:
        messages.append(str(error))
print(json.dumps(messages))
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1], ids=["ours first", "ours last"])
def test_beside_vllm_gguf_plugin_we_stop_with_the_uninstall_command(step):
    install = (sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "vllm-gguf-plugin==0.0.5")
    plugin = cached("vllm-gguf-plugin-0.0.5", lambda folder: run(*install, "--target", folder))
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(plugin)]))
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": search_path, "VLLM_PLUGINS": ""}
    order = ["gguf_core.plugin", "vllm_gguf_plugin"][::step]
    command = [sys.executable, "-c", _WITH_BOTH_PLUGINS, model_file("qwen3", "Q4_K_M"), *order]
    output = subprocess.check_output(command, env=environment, text=True, timeout=600)
    assert ["pip uninstall vllm-gguf-plugin" in text for text in json.loads(output.splitlines()[-1])] == [True, True]
