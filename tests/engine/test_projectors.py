"""From engine arguments to vLLM's multimodal models, without an engine."""

import json

import numpy as np
import pytest
import torch
from vllm.multimodal import MULTIMODAL_REGISTRY

from gguf_core.errors import GGUFError
from tests.engine.running import ON_GPU
from tests.support.folders import fill
from tests.support.seeing import SEERS, picture

pytestmark = pytest.mark.skipif(ON_GPU, reason="loads in float32 on the CPU")
QWEN_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture
def path(tmp_path):
    return SEERS["qwen35"].place(tmp_path)


def projector_of(config):
    return config.model_config.hf_config.quantization_config["additions"].get("vision", {}).get("file")


def prompt_tokens(config, prompt=QWEN_PROMPT, **media):
    processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
    return len(processor(prompt, processor.info.parse_mm_data(media))["prompt_token_ids"])


@pytest.mark.slow  # vLLM inspects each new class of model in a process of its own
@pytest.mark.parametrize("name", SEERS)
def test_the_text_model_stays_quantized_beside_a_dense_tower(name, load, tmp_path):
    model, _ = load(SEERS[name].place(tmp_path, "Q4_K_M"), dtype="float32")
    packed = {key for key, parameter in model.named_parameters() if parameter.dtype == torch.uint8}
    assert all(any(part in key for key in packed) for part in ("embed_tokens", "qkv_proj"))
    assert any("down_proj" in key or "w2_weight" in key for key in packed)
    assert not [key for key in packed if "vis" in key]


@pytest.mark.parametrize("name", ["qwen35", pytest.param("qwen25vl", marks=pytest.mark.slow)])
def test_the_log_names_the_projector_and_a_flag_that_lifts_its_limit(name, configure, tmp_path, log):
    def tokens(config):
        timing = {"total_num_frames": 8, "fps": 2, "frames_indices": list(range(8)), "do_sample_frames": False}
        video = np.stack([picture(1600, 900)] * 8), timing
        prompt = QWEN_PROMPT.replace("image", "video")
        return prompt_tokens(config, image=picture(4000, 3000)), prompt_tokens(config, prompt, video=video)

    path = SEERS[name].place(tmp_path)
    config = configure(path)
    (line,) = {record.message for record in log.records if "projector" in record.message.split()}
    assert line.startswith(f"Serving images with the projector {path.with_name('mmproj.gguf')}. ")
    assert all(3500 < count <= 4096 + 50 for count in tokens(config))  # with markers and time stamps
    lifted = json.loads(line.partition("--mm-processor-kwargs '")[2].partition("'")[0])
    assert min(tokens(configure(path, mm_processor_kwargs=lifted))) > 5500


@pytest.mark.parametrize("flag", ["language_model_only", "skip_tokenizer_init"])
def test_text_alone_does_not_look_at_the_projector(flag, configure, tmp_path):
    fill(tmp_path, {"m.gguf": SEERS["qwen35"].text(), "mmproj.gguf": b"GGUF"})
    options = {"mmproj": str(tmp_path / "mmproj.gguf")}
    config = configure(tmp_path / "m.gguf", model_loader_extra_config=options, **{flag: True})
    assert config.model_config.architectures == ["Qwen3_5ForCausalLM"]


def test_limits_of_zero_leave_the_tower_unloaded(load, path):
    model, _ = load(path, limit_mm_per_prompt={"image": 0, "video": 0})
    assert not [key for key, _ in model.named_parameters() if "visual" in key]


def test_a_named_projector_wins_and_also_suits_dummy_weights(load, path, tmp_path, log):
    named = fill(tmp_path, {"blobs/sha256-abc": SEERS["qwen35"].projector()}) / "blobs/sha256-abc"
    options = {"mmproj": str(named), "mmprog": 1}
    _, config = load(path, model_loader_extra_config=options, load_format="dummy")
    assert (projector_of(config), len(options)) == (str(named), 2)
    assert "Ignoring ['mmprog']" in log.text


@pytest.mark.parametrize(("value", "cause"), [(7, "not the name of a file"), ("absent.gguf", "absent.gguf: ")])
def test_a_name_that_is_no_file(value, cause, configure, path):
    with pytest.raises(GGUFError, match=cause):
        configure(path, model_loader_extra_config={"mmproj": value})


def test_a_projector_from_another_repository_at_its_own_revision(configure, hub):
    seer = SEERS["qwen35"]
    hub.publish("org/text", {"m.gguf": seer.text(), "mmproj-own.gguf": seer.projector()}, branch="v2")
    hub.publish("org/towers", dict.fromkeys(["mmproj-F16.gguf", "mmproj-Q8_0.gguf"], seer.projector()))
    config = configure("org/text", revision="v2", model_loader_extra_config={"mmproj": "org/towers"})
    assert hub.downloads == ["m.gguf", "mmproj-F16.gguf"]
    assert projector_of(config).endswith("/mmproj-F16.gguf")


@pytest.mark.parametrize(
    ("name", "prompt"), [("qwen35", QWEN_PROMPT), pytest.param("gemma3", "<start_of_image>", marks=pytest.mark.slow)]
)
def test_the_users_tokenizer_serves_images_too(name, prompt, configure, tmp_path):
    path, image = SEERS[name].place(tmp_path), picture(300, 300)
    theirs = configure(path, tokenizer=str(SEERS[name].checkpoint()))
    assert prompt_tokens(theirs, prompt, image=image) == prompt_tokens(configure(path), prompt, image=image) > 16
