"""What an `LLM` replies and what it drafts, after prompts that no model was taught."""

import json
import random
import sys

import torch
from vllm import LLM, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

from tests.support.tiny._reciting import SEQUENCE


def watch_drafts():
    """A list that grows by each draft that is scheduled. Only the CPU back end tells the scheduler their tokens."""
    drafts, schedule = [], Scheduler.schedule

    def watched(*args, **kwargs):
        step = schedule(*args, **kwargs)
        drafts.extend(list(tokens) for tokens in step.scheduled_spec_decode_tokens.values())
        return step

    Scheduler.schedule = watched
    return drafts


def main(arguments, output):
    drafts = watch_drafts()
    llm = LLM(**json.loads(arguments), async_scheduling=False)
    prompts = [{"prompt_token_ids": random.Random(length).sample(SEQUENCE, length)} for length in (5, 20, 70)]
    settings = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False)
    replies = [list(result.outputs[0].token_ids) for result in llm.generate(prompts, settings, use_tqdm=False)]
    torch.save({"replies": replies, "drafts": drafts}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
