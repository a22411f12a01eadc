"""Which file drafts, and what is read from it. None of this needs an engine."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from gguf_core.engine.reading import checkpoint_tensors
from gguf_core.extensions import GGUFError, Request
from gguf_core.files import open_model
from gguf_mtp.extension import FLAG, MTP
from tests.support import Contents, Tensor, checkpoint, model_file
from tests.support.drafting import choose, reciting_model, split_off_mtp


def draft_tensors(path):
    model = open_model(path)
    weights = MTP().weights(model, open_model(choose(path))).values()
    return {name: values.float() for weight in weights for name, values in checkpoint_tensors(weight)}


def assert_gives_back(path, folder):
    stored = load_file(folder / "model.safetensors")
    block = ("mtp.", f"model.layers.{AutoConfig.from_pretrained(folder).num_hidden_layers}.")
    lent = ("embed_tokens.weight", "shared_head.head.weight")
    expected = {k: values.float() for k, values in stored.items() if k.startswith(block) and not k.endswith(lent)}
    torch.testing.assert_close(draft_tensors(path), expected, rtol=0, atol=3e-7)


def write(contents, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return contents.write(path)


def sidecar_of(name="qwen35", kind="Q4_K_M"):
    return split_off_mtp(model_file(name, kind))[1]


def with_scaled_norm(sidecar, factor):
    sidecar.tensors["output_norm.weight"] = Tensor.of(sidecar.tensors["output_norm.weight"].values() * factor)
    return sidecar


@pytest.fixture
def trunk(tmp_path):
    return write(split_off_mtp(model_file("qwen35", "Q4_K_M"))[0], tmp_path / "repo" / "Q4_K_M" / "model.gguf")


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next", "glm4moe", "glm4moelite"])
def test_the_layer_gives_back_the_checkpoints_tensors(name, tmp_path):
    assert_gives_back(model_file(name), checkpoint(name))
    trunk, sidecar = split_off_mtp(model_file(name))
    sidecar.write(tmp_path / "mtp-model.gguf")
    assert_gives_back(trunk.write(tmp_path / "model.gguf"), checkpoint(name))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, {"experts": True}], ids=str)
def test_the_converters_sidecar_gives_them_back_too(overrides, tmp_path):
    assert_gives_back(reciting_model(tmp_path, sidecar=True, **overrides), checkpoint("_reciting", **overrides))


def test_optional_tensors_are_treated_as_in_llama_cpp_or_skipped(tmp_path):
    contents = Contents.read(model_file("qwen35"))
    del contents.tensors["blk.4.nextn.shared_head_norm.weight"]
    for table in ("embed_tokens", "shared_head_head"):
        contents.tensors[f"blk.4.nextn.{table}.weight"] = contents.tensors["token_embd.weight"]
    tensors = draft_tensors(contents.write(tmp_path / "model.gguf"))
    assert tensors.keys() == draft_tensors(model_file("qwen35")).keys()
    assert np.array_equal(tensors["mtp.norm.weight"], contents.tensors["output_norm.weight"].values() - 1)


@pytest.mark.parametrize(("removed", "added", "cause"), [
    ("blk.4.nextn.hnorm.weight", None, "'blk.4.nextn.hnorm.weight' is missing"),
    (None, "blk.4.nextn.rotation.weight", "'blk.4.nextn.rotation.weight' is unknown"),
])  # fmt: skip
def test_the_layer_is_audited(removed, added, cause, tmp_path):
    contents = Contents.read(model_file("qwen35", "Q4_K_M"))
    contents.tensors.pop(removed, None)
    contents.tensors |= {added: Tensor.of(np.ones(32))} if added else {}
    with pytest.raises(GGUFError, match=cause):
        draft_tensors(contents.write(tmp_path / "model.gguf"))


def test_an_unused_layer_is_mentioned_only_when_nothing_else_drafts(trunk, log):
    whole = open_model(model_file("qwen35", "Q4_K_M"))
    for model in (open_model(trunk), open_model(model_file("qwen3", "Q4_K_M"))):
        assert MTP().choose(model, Request()) is None
    assert MTP().choose(whole, Request(True, "ngram")) is None
    assert not log.text
    assert MTP().choose(whole, Request()) is None
    assert FLAG in log.text


@pytest.mark.parametrize(
    "place", ["mtp-m.gguf", "the MTP layer.GGUF", "MTP/m.gguf", "../mtp-m.gguf", "../MTP/mtp-m.gguf"]
)
def test_a_sidecar_is_found_by_its_header(trunk, place):
    sidecar = write(sidecar_of(), trunk.parent / place).resolve()
    trunk.with_name("a-full-model-mtp.gguf").symlink_to(model_file("qwen35", "Q4_K_M"))
    trunk.with_name("mtp-0-cut-off.gguf").write_bytes(sidecar.read_bytes()[:-100])
    write(sidecar_of("qwen35moe"), trunk.with_name("mtp-1-another-model.gguf"))
    assert choose(trunk) == sidecar


def test_the_right_weights_win_over_the_right_name(trunk):
    with_scaled_norm(sidecar_of(), 2).write(trunk.with_name("mtp-model.gguf"))
    sidecar = sidecar_of().write(trunk.parents[1] / "mtp-something-else.gguf")
    assert choose(trunk) == sidecar


def test_the_files_own_layer_wins_unless_a_sidecar_is_named(tmp_path):
    (model := tmp_path / "model.gguf").symlink_to(model_file("qwen35", "Q4_K_M"))
    sidecar = sidecar_of().write(tmp_path / "mtp-model.gguf")
    assert choose(model) == model
    assert choose(model, sidecar) == choose(model, sidecar, method=None) == sidecar


def test_another_quantization_may_lend_its_layer(trunk):
    assert choose(trunk, model_file("qwen35")) == model_file("qwen35")


@pytest.mark.parametrize(("metadata", "tensors", "cause"), [
    ({"general.architecture": "qwen35moe", "qwen35moe.nextn_predict_layers": 1}, {}, "architecture is 'qwen35moe'"),
    ({"qwen35.block_count": 9}, {}, "it follows 8 layers, not 4"),
    ({"qwen35.embedding_length": 512}, {}, "its qwen35.embedding_length is 512, not 256"),
    ({}, {"token_embd.weight": np.ones((1056, 256))}, "its vocabulary has 1056 tokens, not 1024"),
    ({}, {"output_norm.weight": np.ones(256)}, "the shapes agree, but its output_norm.weight differs"),
    ({}, {"output_norm.weight": np.full(256, np.nan)}, "the shapes agree, but its output_norm.weight differs"),
])  # fmt: skip
def test_a_sidecar_of_another_model_is_refused_whether_found_or_named(trunk, metadata, tensors, cause):
    contents = sidecar_of()
    contents.metadata |= metadata
    contents.tensors |= {name: Tensor.of(values) for name, values in tensors.items()}
    sidecar = contents.write(trunk.with_name("mtp-model.gguf"))
    for named in (None, sidecar):
        with pytest.raises(GGUFError, match=f"{sidecar}: this belongs to another model than model.gguf: .*{cause}"):
            choose(trunk, named)


def test_a_close_relatives_sidecar_must_be_named(trunk, log):
    sidecar = with_scaled_norm(sidecar_of(), 1.01).write(trunk.with_name("mtp-base.gguf"))
    with pytest.raises(GGUFError, match=r"differs by 1\.0%"):
        choose(trunk)
    assert choose(trunk, sidecar) == sidecar
    assert "fewer drafts may be accepted" in log.text


def test_a_file_without_the_layer_says_what_to_do(trunk):
    with pytest.raises(GGUFError, match=r"has no MTP layer.*put the model's sidecar"):
        choose(trunk)
    with pytest.raises(GGUFError, match="this file holds no MTP layer"):
        choose(model_file("qwen35", "Q4_K_M"), trunk)


def test_a_file_that_only_declares_the_layer(tmp_path):
    contents = Contents.read(model_file("qwen35", "Q4_K_M"))
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith("blk.4.")}
    model = contents.write(tmp_path / "model.gguf")
    with pytest.raises(GGUFError, match="declares an MTP layer but lacks its tensors"):
        choose(model)
    sidecar = sidecar_of().write(tmp_path / "mtp-model.gguf")
    assert choose(model) == sidecar


def test_a_family_without_mtp():
    with pytest.raises(GGUFError, match=r"MTP is supported for deepseek2, .*, qwen3next, not for qwen3"):
        choose(model_file("qwen3", "Q4_K_M"))


def test_a_sidecar_is_no_draft_model(trunk):
    with pytest.raises(GGUFError, match="this is an MTP sidecar"):
        choose(trunk, sidecar_of().write(trunk.with_name("mtp-model.gguf")), method="draft_model")
