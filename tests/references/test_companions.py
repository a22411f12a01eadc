import pytest

from gguf_core.references import find_model
from tests.support import model_file


def names(files, top):
    return [file.path.relative_to(top).as_posix() for file in files]


@pytest.mark.parametrize(("model", "projectors", "expected"), [
    ("m.gguf", ["mmproj-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"], ["mmproj-BF16.gguf"]),
    ("Q4_K_M/m.gguf", ["mmproj-F16.gguf"], ["mmproj-F16.gguf"]),
    ("Q4_K_M/m.gguf", ["mmproj-F32.gguf", "Q4_K_M/mmproj-F16.gguf"], ["Q4_K_M/mmproj-F16.gguf"]),
    ("cat-Q8_0.gguf", ["mmproj-dog-F32.gguf", "cat.mmproj-f16.gguf", "mmproj.gguf"], ["cat.mmproj-f16.gguf"]),
    ("m.gguf", ["mmproj-cat.gguf", "mmproj-dog.gguf"], ["mmproj-cat.gguf", "mmproj-dog.gguf"]),
    ("a/m.gguf", ["b/mmproj.gguf"], []),
])  # fmt: skip
def test_the_projector_by_name_nearness_and_precision(model, projectors, expected, place, samples):
    top = place({model: samples.model} | dict.fromkeys(projectors, samples.projector()))
    assert names(find_model(top / model).projectors(bool), top) == expected


def test_the_sidecar_in_the_nearest_quantization(place, samples):
    models = {"m-Q6_K.gguf": samples.model, "m-Q3_K_M.gguf": samples.model, "m-BF16.gguf": samples.with_mtp}
    sidecars = dict.fromkeys(["MTP/mtp-m-Q4_0.gguf", "MTP/mtp-m-Q8_0.gguf"], samples.sidecar)
    top = place(models | sidecars | {"m-F16.gguf": model_file("qwen3", "Q4_K_M")})
    found = {tag: names(find_model(f"{top}:{tag}").sidecars(), top) for tag in ("Q6_K", "Q3_K_M", "BF16", "F16")}
    assert found == {"Q6_K": ["MTP/mtp-m-Q8_0.gguf"], "Q3_K_M": ["MTP/mtp-m-Q4_0.gguf"], "BF16": [], "F16": []}
