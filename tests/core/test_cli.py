import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gguf_core.cli import main
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from tests.support import Contents, model_file
from tests.support.folders import fill, split_parts


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    return tmp_path / "vllm"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        return output.err if status else output.out.strip()

    return run


def in_a_process(*arguments, before="pass", after="pass"):
    script = f"import sys; from gguf_core import cli, snapshot; {before}; code = cli.main(); {after}; sys.exit(code)"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)


def test_inspect(place, samples, run, cache):
    top = place({"m.gguf": samples.model, "mmproj-F16.gguf": samples.projector(), "mtp-m.gguf": samples.sidecar})
    report, model = json.loads(run("inspect", top, "--json")), open_model(samples.model)
    assert (report["architecture"], report["files"]) == ("qwen35", [f"{top}/m.gguf"])
    assert (report["mmproj"], report["mtp"]) == (f"{top}/mmproj-F16.gguf", f"{top}/mtp-m.gguf")
    assert report["context_length"] == model.metadata["qwen35.context_length"]
    assert report["bytes_by_type"]["Q4_K"] == sum(t.nbytes for t in model.tensors.values() if t.type.name == "Q4_K")
    assert {stop["text"] for stop in report["stop_tokens"]} == {"<|im_end|>", "<|endoftext|>"}
    assert shlex.split(report["command"])[:3] == ["vllm", "serve", str(top)]
    text = run("inspect", top)
    assert all(fact in text for fact in (report["mmproj"], report["mtp"], report["command"], "Q4_K", "<|im_end|>"))
    assert not cache.exists()


def test_inspect_lists_parts_in_order_and_downloads_nothing(hub, run):
    parts = split_parts("m-F32")
    hub.publish("org/repo", parts | {"model.safetensors": b""}, branch="v2", token="hf_secret")
    report = json.loads(run("inspect", "org/repo", "--json", "--revision", "v2", "--hf-token", "hf_secret"))
    assert (report["files"], report["mmproj"], report["mtp"]) == ([f"org/repo/{name}" for name in parts], None, None)
    assert report["command"].startswith("vllm serve org/repo --revision v2 --load-format gguf")
    assert "hf_secret" not in str(report)
    assert not hub.downloads


def test_an_mtp_layer_counts_only_if_its_tensors_are_there(samples, run, tmp_path):
    top = fill(tmp_path, {"a.gguf": samples.with_mtp, "b.gguf": samples.model})
    assert [json.loads(run("inspect", top / f"{name}.gguf", "--json"))["mtp"] for name in "ab"] == [
        f"{top}/a.gguf",
        None,
    ]


def test_sidecars_that_nothing_decides_between_are_listed(samples, run, tmp_path):
    sidecars = dict.fromkeys(["mtp-a.gguf", "mtp-b.gguf"], samples.sidecar)
    report = json.loads(run("inspect", fill(tmp_path, {"m.gguf": samples.model} | sidecars), "--json"))
    assert (report["mtp"], report["undecided"]) == (None, [f"{tmp_path}/{name}" for name in sidecars])


@pytest.mark.parametrize("command", ["inspect", "prepare"])
def test_projectors_that_nothing_decides_between_cost_no_download(command, hub, samples, run):
    projectors = dict.fromkeys(["mmproj-a.gguf", "mmproj-b.gguf"], samples.projector())
    hub.publish("org/repo", {"m.gguf": samples.model} | projectors)
    assert "org/repo/mmproj-a.gguf, org/repo/mmproj-b.gguf" in run(command, "org/repo", status=1)
    assert not hub.downloads


def test_without_the_vision_plugin_no_projector_is_shown(samples, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "gguf_core,gguf_mtp")
    result = in_a_process("inspect", fill(tmp_path, {"m.gguf": samples.model, "mmproj.gguf": samples.projector()}))
    assert (result.returncode, "Projector      none" in result.stdout) == (0, True)
    assert f"{tmp_path}/mmproj.gguf (the plugin gguf_vision is not loaded" in result.stderr


def test_the_context_that_fits(run):
    path = model_file("qwen3", "Q4_K_M")
    model = open_model(path)
    config, weights = plan_model(model).config, sum(tensor.nbytes for tensor in model.tensors.values())
    per_token = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 2 * 2
    for_100 = (3 + (weights + 100.5 * per_token) / 2**30) / 0.92
    found = [json.loads(run("inspect", path, "--json", "--gpu-memory", gib)) for gib in (2, for_100, 80)]
    assert [report["context_that_fits"] for report in found] == [0, 100, config["max_position_embeddings"]]
    with pytest.raises(SystemExit):
        run("inspect", path, "--gpu-memory", "nan")


@pytest.mark.parametrize(("key", "value", "cause"), [
    ("general.architecture", "../../rwkv", "is not supported"),
    ("qwen3.block_count", 9, "is missing"),
    ("tokenizer.ggml.pre", "unheard-of", "unknown split rule"),
])  # fmt: skip
@pytest.mark.parametrize("command", ["inspect", "prepare"])
def test_what_the_server_would_refuse_costs_no_download(command, key, value, cause, hub, run, tmp_path):
    contents = Contents.read(model_file("qwen3", "Q4_K_M"))
    contents.metadata[key] = value
    hub.publish("org/repo", {"m.gguf": contents.write(tmp_path / "m.gguf")})
    message = run(command, "org/repo", status=1)
    assert "error: org/repo/m.gguf: " in message
    assert cause in message
    assert not hub.downloads


def test_a_prepared_cache_needs_no_network_and_no_writing(hub, samples, run, tmp_path):
    files = {"m-Q4_K_M.gguf": samples.model, "mmproj-F16.gguf": samples.projector(), "mtp-m-Q4_0.gguf": samples.sidecar}
    hub.publish("org/repo", files | {"m-Q8_0.gguf": samples.model})
    folder = run("prepare", "org/repo")
    assert hub.downloads == list(files)
    assert Path(folder, "processor_config.json").is_file()
    hub.stop()
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert run("prepare", "org/repo") == folder
    assert None not in map(json.loads(run("inspect", "org/repo", "--json")).get, ("mmproj", "mtp"))
    assert {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_inspect_imports_nothing_heavy(samples, tmp_path):
    top = fill(tmp_path, {"m.gguf": samples.model, "mmproj.gguf": samples.projector()})
    modules = in_a_process("inspect", top, after="print(*sys.modules, file=sys.stderr)").stderr.split()
    assert "gguf_vision.extension" in modules
    assert not {"torch", "vllm", "transformers", "gguf", "numpy", "huggingface_hub"} & set(modules)


def test_a_kill_halfway_leaves_no_snapshot(run, cache):
    kill = "import os; snapshot.write_tokenizer = lambda *_: os.kill(os.getpid(), 9)"
    assert in_a_process("prepare", model_file("qwen3"), before=kill).returncode == -signal.SIGKILL
    assert list(cache.rglob("config.json"))
    assert not list(cache.glob("gguf/[!.]*"))
    assert Path(run("prepare", model_file("qwen3")), "tokenizer.json").is_file()


def test_a_disk_that_fills_up_halfway_leaves_nothing(run, cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    result = in_a_process("prepare", model_file("qwen3"), before=limit)
    assert (result.returncode, list(cache.glob("gguf/*"))) == (1, [])
    assert "snapshot cannot be written" in result.stderr
    assert Path(run("prepare", model_file("qwen3")), "tokenizer.json").is_file()


def test_a_model_replaced_under_the_same_name(run, tmp_path):
    for family in ("qwen3", "llama"):
        folder = run("prepare", shutil.copy(model_file(family, "Q4_K_M"), tmp_path / "m.gguf"))
        assert json.loads(Path(folder, "config.json").read_text())["model_type"] == family
