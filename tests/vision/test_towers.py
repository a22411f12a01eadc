"""Every tower gives back the checkpoint that llama.cpp's converter was given: tensors, config and processor."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoProcessor

from gguf_core.engine.names import canonical
from gguf_core.engine.reading import checkpoint_tensors
from gguf_core.extensions import Addition, GGUFError, projector_type
from gguf_core.files import open_model
from gguf_core.overrides import Overrides
from gguf_core.plan import plan_model
from gguf_core.snapshot import build_snapshot
from gguf_vision.extension import Vision
from gguf_vision.towers import TOWERS
from tests.support import Contents, Tensor, dense_twin
from tests.support.seeing import SEERS, TEXT_HALVES, picture
from tests.support.tiny._small import one_by_one

SLOW = ("qwen35moe", "gemma4large")  # converting takes the time, and the others have their projectors' types
NAMES = [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in SEERS]
NOT_ABOUT_THE_NETWORK = {
    *("_name_or_path", "transformers_version", "architectures", "quantization_config", "dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "audio_config"),
}


def tower_tensors(name, projector):
    return values_of(Vision().weights(open_model(SEERS[name].text()), open_model(projector)))


def values_of(weights):
    return {canonical(key): values.float() for weight in weights.values() for key, values in checkpoint_tensors(weight)}


def snapshot(name, cache, text=None, projector=None, overrides=None):
    addition = Addition(Vision(), open_model(projector or SEERS[name].projector()))
    return build_snapshot(open_model(text or SEERS[name].text()), cache, overrides, additions={"vision": addition})


def test_every_tower_has_a_quick_tiny_model():
    assert {projector_type(open_model(SEERS[name].projector())) for name in SEERS.keys() - SLOW} == TOWERS.keys()
    assert tuple(open_model(SEERS[name].text()).metadata["general.architecture"] for name in TEXT_HALVES) == TEXT_HALVES


@pytest.mark.parametrize("name", NAMES)
def test_the_two_files_give_back_every_tensor(name):
    stored = load_file(SEERS[name].checkpoint() / "model.safetensors")
    if name != "llama4":  # vLLM takes its experts only stacked. Qwen3-VL's are stored transposed
        stored = dict(one_by_one({key: t.mT if ".experts." in key and t.ndim == 3 else t for key, t in stored.items()}))
    expected = {canonical(key): values.float() for key, values in stored.items() if not re.search(r"^mtp\.|audio", key)}
    ours = values_of(plan_model(open_model(SEERS[name].text())).weights) | tower_tensors(name, SEERS[name].projector())
    torch.testing.assert_close(ours, expected, rtol=0, atol=3e-7)


@pytest.mark.parametrize("name", NAMES)
def test_the_config_is_the_checkpoints(name, tmp_path):
    def network(config):
        if "hidden_size" in config and "num_attention_heads" in config:
            config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        return {key: value for key, value in config.items() if key not in NOT_ABOUT_THE_NETWORK}

    def settings(folder):
        config = AutoConfig.from_pretrained(folder).to_dict()
        return network(config) | {part: network(config[part]) for part in ("text_config", "vision_config")}

    ours, original = settings(snapshot(name, tmp_path)), settings(SEERS[name].checkpoint())
    for part in ("text_config", "vision_config"):
        assert ours.pop(part) == original.pop(part)
    assert ours == original


def process(folder, images=(), video=None):
    processor = AutoProcessor.from_pretrained(folder)
    parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * (video is not None)
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    media = {"images": [images]} if images else {"videos": [video], "do_sample_frames": False}
    outputs = processor(text=[text], **media, add_special_tokens=False, return_tensors="pt")
    return {key: value for key, value in outputs.items() if torch.is_tensor(value)}


@pytest.mark.parametrize("name", NAMES)
def test_the_processor_is_the_checkpoints(name, tmp_path):
    folders = snapshot(name, tmp_path), SEERS[name].checkpoint()
    images = [picture(30, 20), picture(256, 256, 1), picture(1000, 333, 2)]
    torch.testing.assert_close(*(process(folder, images) for folder in folders), rtol=0, atol=0)
    if name.startswith("qwen"):
        video = np.stack([picture(120, 90, seed) for seed in range(6)])
        torch.testing.assert_close(*(process(folder, video=video) for folder in folders), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen25vl", "qwen35"])
def test_a_qwen_image_or_video_takes_at_most_4096_tokens(name, tmp_path):
    folder, video = snapshot(name, tmp_path), np.stack([picture(960, 540)] * 32)
    assert 3900 < process(folder, [picture(4000, 3000)])["image_grid_thw"].prod() / 4 <= 4096
    assert 3300 < process(folder, video=video)["video_grid_thw"].prod() / 4 <= 4096


@pytest.mark.parametrize(("name", "kind"), [
    ("qwen25vl", "Q8_0"),
    *(pytest.param(name, kind, marks=pytest.mark.slow) for name, kind in [
        ("qwen3vl", "F16"), ("qwen3vl", "BF16"), ("qwen3vl", "Q8_0"), ("gemma3", "F16"), ("gemma3", "Q8_0"),
        ("gemma4", "BF16"), ("gemma4", "Q8_0"), ("smolvlm", "Q8_0"), ("qwen2vl", "F16"),
    ]),
])  # fmt: skip
def test_a_projector_in_another_precision(name, kind):
    projector = SEERS[name].projector(kind)
    assert kind in {tensor.type.name for tensor in open_model(projector).tensors.values()}
    exact = dense_twin(projector) if kind == "Q8_0" else SEERS[name].projector()
    torch.testing.assert_close(tower_tensors(name, projector), tower_tensors(name, exact), rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", ["qwen2vl", "qwen25vl", "gemma3", "smolvlm"])
def test_an_old_file_with_up_and_down_exchanged(name, tmp_path):
    contents, other = Contents.read(SEERS[name].projector()), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    contents.tensors = {re.sub("ffn_(up|down)", lambda m: other[m[0]], k): v for k, v in contents.tensors.items()}
    contents.metadata["clip.vision.feed_forward_length"] = 0
    old = contents.write(tmp_path / "old.gguf")
    torch.testing.assert_close(tower_tensors(name, old), tower_tensors(name, SEERS[name].projector()), rtol=0, atol=0)


def test_a_gemma_3_file_that_ends_before_the_images_token(tmp_path):
    contents = Contents.read(SEERS["gemma3"].text())
    for key in ("tokens", "scores", "token_type"):
        del contents.metadata[f"tokenizer.ggml.{key}"][1000:]
    contents.tensors["token_embd.weight"] = Tensor.of(contents.tensors["token_embd.weight"].values()[:1000])
    folder = snapshot("gemma3", tmp_path, contents.write(tmp_path / "short.gguf"))
    lent = contents.metadata["tokenizer.ggml.tokens"].index("<unused0>")
    assert AutoConfig.from_pretrained(folder).image_token_index == lent
    ours, original = (process(each, [picture(50, 50)])["input_ids"] for each in (folder, SEERS["gemma3"].checkpoint()))
    assert ours.tolist() == original.where(original != 1000, lent).tolist()


def test_the_users_config_wins_and_keeps_the_axes_of_positions(tmp_path):
    published = json.loads((SEERS["qwen25vl"].checkpoint() / "config.json").read_text())
    published["vision_config"]["window_size"] = 56
    overrides = Overrides(published, text_config={"rope_parameters": {"rope_theta": 7.0}})
    config = AutoConfig.from_pretrained(snapshot("qwen25vl", tmp_path, overrides=overrides))
    assert config.vision_config.window_size == 56
    assert config.text_config.rope_parameters.items() >= {"rope_theta": 7.0, "mrope_section": [8, 12, 12]}.items()


@pytest.mark.parametrize("name", NAMES)
def test_any_one_key_or_tensor_amiss_gives_our_error_or_no_change(name):
    model, projector = open_model(SEERS[name].text()), open_model(SEERS[name].projector())
    text = plan_model(model).config

    def outcome(metadata=projector.metadata, tensors=projector.tensors):
        files, vision = type(projector)(projector.path, metadata, tensors, "", projector.parts), Vision()
        try:
            vision.misfit(model, files)
            return vision.configure(text, model, files), vision.settings(model, files), vision.weights(model, files)
        except GGUFError as error:
            assert str(error).startswith(f"{projector.path}: ")

    sound = outcome()
    assert sound
    for key in (key for key in projector.metadata if key.startswith("clip.vision.") and "_type" not in key):
        for value in ("odd", -1, [float("nan")] * 3):
            assert outcome(dict(projector.metadata) | {key: value}) in (None, sound), (key, value)
        for value in (0, 7, 2**40):
            outcome(dict(projector.metadata) | {key: value})
    for absent in (key for key in projector.tensors if not key.startswith(("a.", "mm.a."))):
        others = {key: value for key, value in projector.tensors.items() if key != absent}
        assert outcome(tensors=others) is None, absent
