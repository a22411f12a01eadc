import shutil

import pytest
import torch

from gguf_core.engine.reading import dense_values
from gguf_core.errors import GGUFError
from gguf_core.files import open_model
from gguf_core.header import read_header
from gguf_core.plan import plan_model
from tests.support import model_file
from tests.support.folders import split_llama


@pytest.fixture
def parts(tmp_path):
    return sorted(shutil.copytree(split_llama(), tmp_path / "modèle à trois").iterdir())


def test_any_part_names_the_whole_model(parts):
    assert "output.weight" not in read_header(parts[0]).tensors
    whole = plan_model(open_model(model_file("llama")))
    for part in parts:
        model = open_model(part)
        assert model.parts == tuple(parts)
        plan = plan_model(model)
        assert plan.config == whole.config
        assert all(torch.equal(dense_values(plan.weights[name]), dense_values(w)) for name, w in whole.weights.items())


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    with pytest.raises(GGUFError, match=f"{parts[2].name}: part 3 of {len(parts)} is missing"):
        open_model(parts[0])


def test_a_part_under_the_name_of_another(parts):
    shutil.copy(parts[1], parts[2])
    with pytest.raises(GGUFError, match="this is not part 3"):
        open_model(parts[0])


def test_a_renamed_part(parts):
    with pytest.raises(GGUFError, match="is not named like"):
        open_model(parts[1].rename(parts[1].with_name("model.gguf")))


def test_parts_are_sought_beside_a_link(parts, tmp_path):
    links = [tmp_path / part.name for part in parts]
    for index, (part, link) in enumerate(zip(parts, links, strict=True)):
        link.symlink_to(part.rename(part.with_name(f"blob{index}")))
    assert open_model(links[1]).parts == tuple(links)
