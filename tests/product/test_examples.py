"""`make serve`, and the examples. `tests/engine/test_mtp.py` runs the one for MTP."""

import json
import os
import re
import shlex
import subprocess
import sys
import venv

import pytest

from tests.engine.running import ENVIRONMENT, ON_GPU, engine_arguments, engine_flags, free_port, listening, on_cpu
from tests.product.manual import REPOSITORY, from_readme
from tests.support import smollm2, smolvlm

# This environment, as it is.
MAKE_VARIABLES = [f"VENV={sys.prefix}", "INSTALLED=", f"ENGINE={'cuda' if ON_GPU else 'cpu'}"]


def example(name, *arguments, **settings):
    command = [sys.executable, REPOSITORY / "examples" / name, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=900, **settings
    )


def make_serve(line, folder):
    port = free_port()
    variables = [*MAKE_VARIABLES, f"PORT={port}", f"ARGS={shlex.join(engine_flags())}"]
    return listening(["-c", f"exec {line} {shlex.join(variables)}"], port, folder, program="sh")


def test_the_demo_answers_the_commands_that_it_prints_and_the_chat_example(tmp_path):
    smolvlm()  # the server is offline
    with make_serve(from_readme("make serve"), tmp_path) as server:
        printed = re.findall(r"^  \S.*", server.log.read_text().replace("\\\n", ""), re.M)[:2]
        seen, answered = (subprocess.check_output(line, shell=True, text=True, timeout=600) for line in printed)
        assert "red" in seen.lower()
        assert "Paris" in json.loads(answered)["choices"][0]["message"]["content"]

        options, question = ["--url", server.client.base_url, "--temperature", 0], "What is the capital of France?"
        counts = [server.metric("vllm:prompt_tokens_total")]
        for questions, typed in ([question], ""), ([], f"{question}\n\n{question}\n"):
            assert "Paris" in example("chat.py", *questions, *options, input=typed, check=True).stdout
            counts.append(server.metric("vllm:prompt_tokens_total"))
        one_turn, two_turns = counts[1] - counts[0], counts[2] - counts[1]
        assert two_turns > 3 * one_turn  # the second prompt holds the first turn


@pytest.mark.slow
def test_make_serves_a_given_model(tmp_path):
    line = from_readme("make serve MODEL=").replace("model.gguf", shlex.quote(str(smollm2())))
    with make_serve(line, tmp_path) as server:
        assert server.model == str(smollm2())


@pytest.mark.parametrize("name", ["chat.py", "image_chat.py"])
def test_without_a_server_an_example_says_so_in_one_line(name):
    url = f"http://127.0.0.1:{free_port()}/v1"
    result = example(name, "--url", url, input="Hello\n")
    assert (result.returncode, result.stderr) == (1, f"Asking {url} failed: Connection error.\n")


@pytest.mark.slow
def test_the_batch_example_prints_only_replies_in_the_order_of_the_prompts():
    capitals = {"What is the capital of France?": "Paris", "What is the capital of Japan?": "Tokyo"}
    options = ["--prompts", "-", "--tokens", 20, "--engine-args", json.dumps(engine_arguments())]
    output = example("offline_batch.py", smollm2(), *options, input="\n\n".join(capitals), check=True).stdout
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["prompt"] for line in lines] == list(capitals)
    assert all(capitals[line["prompt"]] in line["reply"] for line in lines)


@on_cpu
@pytest.mark.parametrize("has_vllm", [True, False], ids=["beside vLLM", "without vLLM"])
def test_without_a_gpu_the_gpu_tests_fail_before_anything_is_installed(has_vllm, tmp_path):
    venv.create(bare := tmp_path / "bare")
    python = sys.executable if has_vllm else bare / "bin" / "python"
    command = [*from_readme("make test-gpu").split(), f"PYTHON={python}", f"VENV={tmp_path}/venv", "NVIDIA_GPUS="]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode
    assert f"No GPU was found by {'torch' if has_vllm else 'nvidia-smi'}" in result.stderr
    assert list(tmp_path.iterdir()) == [bare]
