"""The log-probabilities that an engine gives to English prose as a prompt, and to what it samples after it."""

import json
import sys
from pydoc_data.topics import topics

import torch
from vllm import LLM, SamplingParams

PROMPT_LENGTHS = (900, 900, 700, 300, 100, 30)  # on both sides of the switch to the dense GEMM
CROWDS, START, NEW_TOKENS = (1, 1, 4, 8, 16), 16, 96


def main(arguments, output):
    llm = LLM(**json.loads(arguments))
    prose = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
    text = iter(llm.get_tokenizer().encode(prose))

    def generate(lengths, **settings):
        prompts = [{"prompt_token_ids": [next(text) for _ in range(length)]} for length in lengths]
        return llm.generate(prompts, SamplingParams(ignore_eos=True, seed=0, **settings), use_tqdm=False)

    def scored(ids, steps):
        """A sequence, and the log-probabilities of its last tokens."""
        chosen = [step[token].logprob for token, step in zip(ids[-len(steps) :], steps, strict=True)]
        return torch.tensor(ids), torch.tensor(chosen)

    prompts = [generate([length], max_tokens=1, prompt_logprobs=0)[0] for length in PROMPT_LENGTHS]
    replies = [each for users in CROWDS for each in generate([START] * users, max_tokens=NEW_TOKENS, logprobs=0)]
    findings = {
        "prefill": [scored(each.prompt_token_ids, each.prompt_logprobs[1:]) for each in prompts],
        "decode": [scored([*r.prompt_token_ids, *r.outputs[0].token_ids], r.outputs[0].logprobs) for r in replies],
    }
    torch.save(findings, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
