"""`vllm serve` and the `openai` client, as a user runs them."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.engine.running import serve, serve_command
from tests.support import model_file, smollm2
from tests.support.tiny import qwen35_taught as taught

pytestmark = pytest.mark.end_to_end


def test_a_real_model_answers_and_stops_by_itself(tmp_path):
    lone = tmp_path / "un modèle.gguf"
    lone.symlink_to(smollm2())
    (tmp_path / "config.json").write_text("{a stray file")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema | {"additionalProperties": False}}}
    with serve(lone, tmp_path, max_model_len=None) as server:
        assert [model.id for model in server.client.models.list()] == [str(lone)]
        (choice,) = server.chat(question, max_tokens=200).choices
        assert "Paris" in choice.message.content
        assert choice.finish_reason == "stop"
        (choice,) = server.chat(question, max_tokens=60, response_format=shape).choices
        assert json.loads(choice.message.content) == {"city": "Paris"}


def test_a_taught_hybrid_streams_its_reasoning_and_a_tool_call(tmp_path):
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "qwen3_coder", "enable_auto_tool_choice": True}
    with serve(model_file("qwen35_taught", "Q8_0"), tmp_path, **parsers) as server:
        assert "--reasoning-parser qwen3 --tool-call-parser qwen3_coder" in server.log.read_text()
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        stream = server.chat(taught.QUESTION, tools=taught.TOOLS, max_tokens=200, stream=True, extra_body=thinking)
        choices = [chunk.choices[0] for chunk in stream]
        thoughts = [choice.delta.reasoning for choice in choices if getattr(choice.delta, "reasoning", None)]
        calls = [call.function for choice in choices for call in choice.delta.tool_calls or []]
        assert len(thoughts) > 1
        assert "".join(thoughts).strip() == taught.REASONING
        assert [call.name for call in calls if call.name] == ["get_weather"]
        assert json.loads("".join(call.arguments or "" for call in calls)) == {"city": "Paris"}
        assert choices[-1].finish_reason == "tool_calls"

        # This turn ends on another token than the file's one EOS id.
        direct = {"chat_template_kwargs": {"enable_thinking": False}}
        (choice,) = server.chat(taught.QUESTION, max_tokens=200, extra_body=direct).choices
        assert (choice.message.content, choice.finish_reason) == (taught.PLAIN_ANSWER, "stop")


@pytest.mark.slow
def test_a_damaged_file_stops_the_start_with_one_message(tmp_path):
    path = shutil.copy(model_file("qwen3", "Q4_K_M"), tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:-1000])
    command = [sys.executable, *serve_command(path, host="127.0.0.1")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode
    message = f"{path}: the file is cut short: 1,000 bytes are missing. Download the file again."
    assert result.stderr.splitlines()[-1].endswith(message)
