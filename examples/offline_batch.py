"""Answer a file of prompts in one batch, without a server.

python examples/offline_batch.py model.gguf [--prompts prompts.txt] > replies.jsonl

It prints a line of JSON for each prompt, in their order.
"""

import argparse
import json
import os

PROMPTS = ["What is the capital of France?", "Name three prime numbers.", "Write a haiku about rain."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="as for `vllm serve`")
    parser.add_argument("--prompts", type=argparse.FileType(), help="a text file with one prompt a line, or -")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens in a reply")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="further arguments of LLM(), as JSON")
    options = parser.parse_args()
    prompts = [line.strip() for line in options.prompts or PROMPTS if line.strip()]
    if not prompts or options.tokens < 1:
        parser.error("there must be a prompt, and --tokens must be at least 1")

    with open(os.dup(1), "w", encoding="utf-8") as replies:
        os.dup2(2, 1)  # vLLM's log stays out of the replies
        from vllm import LLM, SamplingParams

        llm = LLM(options.model, **options.engine_args)
        sampling = SamplingParams(temperature=options.temperature, max_tokens=options.tokens)
        results = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], sampling)
        for prompt, result in zip(prompts, results, strict=True):
            (reply,) = result.outputs
            line = {"prompt": prompt, "reply": reply.text, "finish_reason": reply.finish_reason}
            print(json.dumps(line, ensure_ascii=False), file=replies)


if __name__ == "__main__":
    main()
