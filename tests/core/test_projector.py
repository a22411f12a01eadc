"""Which projector is served, in a folder and on the Hub, and what is said of the others."""

import pytest

from gguf_core.errors import GGUFError
from gguf_core.projector import choose_projector
from gguf_core.references import Role, find_model
from gguf_vision.plugin import register
from tests.support import Contents, model_file
from tests.support.seeing import SEERS


@pytest.fixture(autouse=True)
def plugin():
    register()


@pytest.fixture
def own():
    return SEERS["qwen35"].projector()


@pytest.fixture
def changed(own, tmp_path):
    def changed(metadata=(), without=None):
        contents = Contents.read(own)
        contents.metadata |= metadata
        contents.tensors.pop(without, None)
        return contents.write(tmp_path / "changed")

    return changed


def chosen(model, named=None):
    projector = choose_projector(find_model(model), named and find_model(named, role=Role.PROJECTOR))
    return projector and projector.model.path.name


def test_two_models_of_one_width_each_get_their_own_whatever_the_names(place):
    models = {"a.gguf": SEERS["qwen35"].text(), "b.gguf": SEERS["qwen3vl"].text(), "c.gguf": SEERS["gemma3"].text()}
    owners = {"mmproj-b.gguf": "qwen35", "mmproj-c.gguf": "qwen3vl", "mmproj-a.gguf": "gemma3"}
    top = place(models | {name: SEERS[owner].projector() for name, owner in owners.items()})
    assert [chosen(top / model) for model in models] == list(owners)


@pytest.mark.parametrize(("model", "projector", "reason"), [
    ("qwen35", {"clip.vision.projection_dim": 288}, "it is for a model of width 288, not 256"),
    ("qwen35", "gemma3", "it is for gemma3, not for qwen35"),
    ("qwen35", "qwen3vl", "it has 2 deepstack layers, and the model takes 0"),
    ("qwen3", "qwen35", "not for qwen3"),
    ("llama", "smolvlm", "the model's vocabulary lacks <image>"),
])  # fmt: skip
def test_another_models_projector_is_passed_over_or_if_named_refused(model, projector, reason, place, changed, log):
    projector = SEERS[projector].projector() if isinstance(projector, str) else changed(projector)
    top = place({"m.gguf": model_file(model), "mmproj-m.gguf": projector})
    assert chosen(top) is None
    assert f"Serving text only. Passing over {top}/mmproj-m.gguf (" in log.text
    assert reason in log.text
    with pytest.raises(GGUFError, match=f"mmproj-m.gguf: this is not the projector of m.gguf: .*{reason}"):
        chosen(top, top / "mmproj-m.gguf")


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("metadata", "reason"), [
    ({"clip.projector_type": "unheard-of"}, "its type, 'unheard-of', is not one of gemma3, "),
    ({"clip.has_vision_encoder": False, "clip.has_audio_encoder": True}, "it is for audio"),
])  # fmt: skip
def test_a_projector_of_no_use_leaves_text(metadata, reason, named, place, changed, samples, log):
    top = place({"m.gguf": samples.model, "mmproj.gguf": changed(metadata)})
    assert chosen(top, named and top / "mmproj.gguf") is None
    assert reason in log.text


def test_no_projector_and_a_good_one_beside_a_useless_one_need_no_warning(place, own, changed, samples, log):
    useless = changed({"clip.projector_type": "unheard-of"})
    files = {"a/m.gguf": samples.model, "b/m.gguf": samples.model, "b/mmproj-m.gguf": useless, "b/mmproj.gguf": own}
    top = place(files)
    assert (chosen(top / "a/m.gguf"), chosen(top / "b/m.gguf"), log.text) == (None, "mmproj.gguf", "")


def test_a_name_decides_where_nothing_else_does(place, own, samples):
    top = place({"m.gguf": samples.model, "mmproj-cat.gguf": own, "mmproj-dog.gguf": own})
    with pytest.raises(GGUFError, match=r"mmproj-cat\.gguf, .*mmproj-dog\.gguf\. Name one with --model-loader-extra"):
        chosen(top)
    assert chosen(top, top / "mmproj-dog.gguf") == "mmproj-dog.gguf"


def test_a_named_folder_gives_its_best_precision(place, own, samples):
    top = place({"m-Q4_K_M.gguf": samples.model} | {f"tower-{kind}.gguf": own for kind in ("Q8_0", "F16", "BF16")})
    assert (chosen(top, top), chosen(top, f"{top}:Q8_0")) == ("tower-BF16.gguf", "tower-Q8_0.gguf")
    with pytest.raises(GGUFError, match="this is a model, not a multimodal projector"):
        chosen(top, top / "m-Q4_K_M.gguf")


@pytest.mark.parametrize(("cut", "others", "expected"), [
    ("mmproj-cat-F16.gguf", ["dog.gguf"], GGUFError),
    ("mmproj-cat-F16.gguf", ["mmproj-dog-F16.gguf"], GGUFError),
    ("mmproj-F16.gguf", ["cat-Q8_0.gguf"], GGUFError),
    ("mmproj-F16.gguf", ["dog.gguf"], None),
    ("mmproj-dog-F16.gguf", [], None),
    ("mmproj-F32.gguf", ["mmproj-F16.gguf"], "mmproj-F16.gguf"),
])  # fmt: skip
def test_a_cut_projector_stops_the_start_if_it_is_plainly_the_models(cut, others, expected, place, own, samples, log):
    files = {name: own if "mmproj" in name else samples.model for name in ("cat-Q4_0.gguf", *others)}
    top = place(files | {cut: own.read_bytes()[:-1000]})
    message = f"{cut}: the file is cut short"
    if expected is GGUFError:
        with pytest.raises(GGUFError, match=f"{message}.*--language-model-only"):
            chosen(top / "cat-Q4_0.gguf")
    else:
        assert chosen(top / "cat-Q4_0.gguf") == expected
        assert message in log.text
    with pytest.raises(GGUFError, match=message):
        chosen(top / "cat-Q4_0.gguf", top / cut)


def test_a_fitting_projector_that_lacks_a_tensor_stops_the_start(place, changed, samples):
    top = place({"m.gguf": samples.model, "mmproj.gguf": changed(without="v.blk.1.ln2.bias")})
    with pytest.raises(GGUFError, match=r"mmproj\.gguf: the tensor 'v\.blk\.1\.ln2\.bias' is missing.*-model-only"):
        chosen(top)
