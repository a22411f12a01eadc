"""Chat with a running server, with the `openai` client.

vllm serve model.gguf                  # or `make serve`
python examples/chat.py [QUESTION ...]

Without a question, it reads one from each line of its input, until Ctrl-D. The model sees the earlier turns.
"""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import openai


def typed_questions() -> Iterator[str]:
    try:
        while True:
            yield input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return


def chat(url: str, questions: Iterable[str], temperature: float | None) -> None:
    client = openai.OpenAI(base_url=url, api_key=os.environ.get("VLLM_API_KEY", "none"))
    model = client.models.list().data[0].id
    messages: list[Any] = []
    for question in filter(str.strip, questions):
        messages.append({"role": "user", "content": question})
        reply = ""
        for chunk in client.chat.completions.create(
            model=model, messages=messages, temperature=temperature, stream=True
        ):
            reply += (text := chunk.choices[0].delta.content or "")
            print(text, end="", flush=True)
        print()
        messages.append({"role": "assistant", "content": reply})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", metavar="QUESTION")
    parser.add_argument("--temperature", type=float, help="by default, the model's")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="by default, %(default)s")
    options = parser.parse_args()
    try:
        chat(options.url, options.questions or typed_questions(), options.temperature)
    except openai.APIError as error:
        sys.exit(f"Asking {options.url} failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
