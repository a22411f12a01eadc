"""Workers on other machines. Ray sends them the engine's config, pickled; without Ray each node makes its own."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.nodes import fingerprint
from tests.engine.drafting import mtp
from tests.engine.running import ENVIRONMENT, ON_GPU, free_port, serve_command, started
from tests.support import Contents, model_file
from tests.support.drafting import split_off_mtp

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cache(configure, monkeypatch, tmp_path):
    """The snapshots of this test alone. What vLLM knows of its model classes is still shared, since that is slow."""
    root, known = tmp_path / "cache", Path(ENVIRONMENT["VLLM_CACHE_ROOT"], "modelinfos")
    root.mkdir()
    known.mkdir(parents=True, exist_ok=True)
    (root / known.name).symlink_to(known)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(root))
    return root / "gguf"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fine_tuned(path, target):
    """The same header, and other weights in one tensor."""
    model = Contents.read(path)
    model.write(target)
    tensor = open_model(target).tensors["blk.1.ffn_down.weight"]
    with target.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(model.tensors[tensor.name].data[::-1].tobytes())
    return target


def test_a_new_process_with_an_empty_cache_builds_the_same_snapshot(configure, cache, tmp_path):
    for name, part in zip(("m.gguf", "mtp-m.gguf"), split_off_mtp(model_file("qwen35", "Q4_K_M")), strict=True):
        part.write(tmp_path / name)
    overrides = {"text_config": {"max_position_embeddings": 2048}}
    config = configure(tmp_path / "m.gguf", speculative_config=mtp(1), hf_overrides=overrides)
    expected = contents(cache)
    shutil.rmtree(cache.parent)
    worker = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", worker], input=pickle.dumps(config), check=True, cwd=ROOT)
    assert contents(cache) == expected
    assert "tokenizer.json" in {path.name for path in expected}


def test_the_snapshots_of_a_tokenizer_and_a_draft_model_are_built_too(configure, cache):
    drafter = {"model": str(model_file("qwen3", "Q4_K_M")), "num_speculative_tokens": 1}
    tokenizer = str(model_file("qwen3moe", "Q4_K_M"))
    sent = pickle.dumps(configure(model_file("qwen3"), tokenizer=tokenizer, speculative_config=drafter))
    expected = contents(cache)
    shutil.rmtree(cache)
    pickle.loads(sent)
    assert contents(cache) == expected
    assert len(list(cache.iterdir())) == 3


def test_another_file_or_none_is_refused(configure, cache, tmp_path):
    path = Path(shutil.copy(model_file("qwen3", "Q4_K_M"), tmp_path / "m.gguf"))
    sent = pickle.dumps(configure(path))
    shutil.rmtree(cache)
    shutil.copy(model_file("qwen3"), path)
    with pytest.raises(GGUFError, match="not the file that the engine was configured from"):
        pickle.loads(sent)
    path.unlink()
    with pytest.raises(GGUFError, match="this node does not have the file"):
        pickle.loads(sent)
    assert not cache.exists()


def test_a_model_from_the_hub_is_fetched_at_the_heads_commit(configure, hub, cache):
    hub.publish("org/model-GGUF", {"Q4/m-Q4_K_M.gguf": model_file("qwen3", "Q4_K_M")})
    config = configure("org/model-GGUF:Q4_K_M")
    path, expected = Path(config.quant_config.source["file"]), contents(cache)
    hub.publish("org/model-GGUF", {"Q4/m-Q4_K_M.gguf": model_file("llama", "Q4_K_M")})
    for folder in (cache, hub.cache):
        shutil.rmtree(folder)
    pickle.loads(pickle.dumps(config))
    assert contents(cache) == expected
    assert path.read_bytes() == model_file("qwen3", "Q4_K_M").read_bytes()


def test_the_fingerprint_is_of_the_weights_and_not_of_the_path(tmp_path):
    original = model_file("qwen3", "Q4_K_M")
    first, second = (open_model(Contents.read(original).write(tmp_path / name)) for name in ("a.gguf", "b.gguf"))
    tuned = open_model(fine_tuned(original, tmp_path / "tuned.gguf"))
    assert first.digest == tuned.digest
    assert fingerprint([first]) == fingerprint([second]) != fingerprint([tuned])


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the nodes are two cores of a CPU")
def test_two_nodes_with_different_weights_do_not_start(tmp_path):
    original = Contents.read(model_file("qwen3", "Q4_K_M")).write(tmp_path / "m.gguf")
    shared = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    head = serve_command(original, host="127.0.0.1", port=free_port(), node_rank=0, **shared)
    other = serve_command(fine_tuned(original, tmp_path / "tuned.gguf"), node_rank=1, headless=True, **shared)
    (tmp_path / "other").mkdir()
    with started(other, tmp_path / "other"), started(head, tmp_path) as (process, log):
        assert process.wait(600)
    assert "rank 1 sees another file than rank 0 does" in log.read_text()
