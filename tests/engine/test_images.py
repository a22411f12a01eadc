"""Images through `vllm serve` and the `openai` client. Each test starts one engine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from PIL import ExifTags, Image

from tests.engine.drafting import first_draft_acceptance, mtp
from tests.engine.running import ON_GPU, TWO_CORES, best_dtype, on_cpu, serve
from tests.engine.seeing import KEPT_TOKENS, Reference, ask
from tests.support import smolvlm
from tests.support.drafting import reciting_model
from tests.support.folders import fill
from tests.support.seeing import SEERS, drawing, encoded, picture, question

pytestmark = pytest.mark.end_to_end
slow = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "image_chat.py"


def requests(name):
    rotated = Image.Exif()
    rotated[ExifTags.Base.Orientation] = 6
    images = {
        "no image": [],
        "square": [encoded(picture(256, 256, 1))],
        "tall": [encoded(picture(224, 448, 2))],
        "to be resized": [encoded(picture(501, 167, 3))],
        "two": [encoded(picture(90, 130, 4)), encoded(picture(300, 200, 5))],
        "JPEG": [encoded(picture(200, 150, 6), "JPEG")],
        "WebP": [encoded(picture(200, 150, 7), "WebP")],
        "grey": [encoded(picture(200, 150, 8, "L"))],
        "transparent": [encoded(picture(200, 150, 9, "RGBA"))],
        "rotated": [encoded(picture(300, 150, 10), "JPEG", exif=rotated)],
    }
    # After a Qwen2.5-VL video that is longer than wide, vLLM and transformers count positions differently.
    video = {"video": {"frames": [encoded(picture(200, 150, seed), "JPEG") for seed in range(4)]}}
    return {case: {"files": files} for case, files in images.items()} | (video if name.startswith("qwen") else {})


def rms(differences):
    return torch.cat(list(differences)).square().mean().sqrt().item()


def assert_sees_as(reference, name, path, folder, **arguments):
    """Within 1e-3 in float32. In bfloat16, within twice what that dtype costs the reference itself."""
    cases, dtype = requests(name), best_dtype(name)
    arguments |= {"max_logprobs": KEPT_TOKENS, "limit_mm_per_prompt": {"image": 2, "video": int("video" in cases)}}
    with serve(path, folder, dtype=dtype, **arguments) as server:
        assert f"Serving images with the projector {path.with_name('mmproj.gguf')}" in server.log.read_text()
        sound = cases["square"]["files"][0]
        for files in ([b"not an image"], [sound[: len(sound) // 2]], [sound] * 3):
            with pytest.raises(openai.BadRequestError):
                ask(server, files)
        with ThreadPoolExecutor(4) as users:
            replies = dict(zip(cases, users.map(lambda media: ask(server, **media), cases.values()), strict=True))
        if "speculative_config" in arguments:
            assert server.metric("vllm:spec_decode_num_drafts_total") >= len(cases)

    exact = {case: reference.logprobs(replies[case], **media) for case, media in cases.items()}
    errors = {case: replies[case].logprobs - exact[case] for case in cases}
    other = replies["square"].logprobs - reference.logprobs(replies["square"], [encoded(picture(256, 256, 11))])
    gaps = {case: error.abs().max().item() if dtype == "float32" else rms([error]) for case, error in errors.items()}
    allowed = 1e-3
    if dtype != "float32":
        costs = [reference.logprobs(replies[c], **cases[c], dtype=torch.bfloat16) - exact[c] for c in cases]
        allowed = 2 * max(rms([cost]) for cost in costs)
        print(f"RMS gap of all requests: {rms(errors.values()):.4f}, of {2 * rms(costs):.4f} allowed")
        assert rms(errors.values()) <= 2 * rms(costs)
    print(f"Largest gap: {max(gaps.values()):.2g}, of {allowed:.2g} allowed. Another picture: {rms([other]):.2g}")
    assert not {case: gap for case, gap in gaps.items() if not gap <= allowed}
    assert rms([other]) > allowed


@pytest.mark.parametrize("name", [name if name == "qwen35" else pytest.param(name, marks=slow) for name in SEERS])
def test_float_files_see_what_their_checkpoint_sees(name, tmp_path):
    reference = Reference.of_checkpoint(SEERS[name].checkpoint(), causal=not ON_GPU)
    assert_sees_as(reference, name, SEERS[name].place(tmp_path), tmp_path)


@slow
@pytest.mark.parametrize("name", SEERS)
def test_a_quantized_model_sees_what_its_twin_sees(name, tmp_path):
    """Qwen3.5 drafts with its MTP layer meanwhile."""
    seer, drafting = SEERS[name], {"speculative_config": mtp(2)} if name.startswith("qwen35") else {}
    reference = Reference.of_twin(seer.text("Q4_K_M"), seer.projector(), tmp_path, causal=not ON_GPU)
    assert_sees_as(reference, name, seer.place(tmp_path, "Q4_K_M"), tmp_path, **drafting)


@slow
def test_drafts_are_accepted_beside_a_tower(tmp_path):
    fill(tmp_path, {"mmproj.gguf": SEERS["qwen35"].projector()})
    assert first_draft_acceptance(reciting_model(tmp_path), tmp_path, mtp(2)) >= 0.9
    assert "Serving images" in (tmp_path / "engine.log").read_text()


@slow
@on_cpu
def test_two_ranks_see_what_the_twin_sees(tmp_path):
    seer = SEERS["qwen25vl"]
    reference = Reference.of_twin(seer.text("Q4_K_M"), seer.projector(), tmp_path, causal=True)
    assert_sees_as(
        reference, "qwen25vl", seer.place(tmp_path, "Q4_K_M"), tmp_path, env=TWO_CORES, tensor_parallel_size=2
    )


@slow
@pytest.mark.parametrize("name", ["qwen2vl", "qwen3vl", "qwen3vlmoe"])
def test_beside_a_projector_of_no_use_the_text_half_serves_alone(name, samples, tmp_path):
    seer, unknown = SEERS[name], {"general.architecture": "clip", "clip.projector_type": "unheard-of"}
    fill(tmp_path, {"model.gguf": seer.text(), "mmproj.gguf": samples.other("unknown", unknown)})
    with serve(tmp_path / "model.gguf", tmp_path, dtype="float32", max_logprobs=KEPT_TOKENS) as server:
        assert "Serving text only" in server.log.read_text()
        with pytest.raises(openai.BadRequestError, match="not a multimodal model"):
            ask(server, [encoded(picture(64, 64))])
        reply = ask(server)
    expected = Reference.of_checkpoint(seer.checkpoint(), causal=True).logprobs(reply)
    torch.testing.assert_close(reply.logprobs, expected, rtol=0, atol=1e-3)


@slow
def test_a_real_model_names_colours_and_shapes(tmp_path):
    def tiles(pixels):
        return {"extra_body": {"mm_processor_kwargs": {"size": {"longest_edge": pixels}}}}

    which_colour = "Which color is it? Answer in one word."
    arguments = {"max_model_len": 2048, "skip_mm_profiling": not ON_GPU, "trust_request_mm_kwargs": True}
    with serve(smolvlm("Q4_0"), tmp_path, **arguments) as server:
        for colour, shape in [("red", "circle"), ("blue", "square"), ("green", "triangle"), ("yellow", "circle")]:
            for text, word in {which_colour: colour, "What shape is this?": shape}.items():
                reply = server.chat(question(text, drawing(colour, shape)), max_tokens=30, **tiles(512))
                print(f"{colour} {shape}: {reply.choices[0].message.content}")
                assert word in reply.choices[0].message.content.lower()
        reply = server.chat(question("What?", drawing("red", "circle", (1024, 512))), max_tokens=1, **tiles(1024))
        assert 3 * 64 < reply.usage.prompt_tokens < 4 * 64  # two tiles, and the whole

        # By default, in seventeen tiles.
        (tmp_path / "picture.png").write_bytes(drawing("blue", "triangle"))
        before, url = server.metric("vllm:prompt_tokens_total"), server.client.base_url
        command = [EXAMPLE, tmp_path / "picture.png", "--ask", which_colour, "--url", url]
        answer = subprocess.check_output([sys.executable, *map(str, command)], text=True, timeout=600)
        print(f"blue triangle: {answer}")
        assert "blue" in answer.lower()
        assert server.metric("vllm:prompt_tokens_total") - before > 17 * 64
