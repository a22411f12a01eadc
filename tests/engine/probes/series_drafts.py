"""As in `series.py`, but what each engine's drafter proposes, step by step, after the same prompts."""

import random
import sys

from vllm import SamplingParams

from tests.engine.probes import series


def study(llm):
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    drafter = getattr(runner, "speculator", None) or runner.drafter  # vLLM has two runners
    propose, drafts = drafter.propose, []

    def watched(*args, **kwargs):
        tokens = propose(*args, **kwargs)
        drafts[-1].append(tokens[0].tolist())
        return tokens

    drafter.propose = watched
    settings = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, detokenize=False)
    for length in range(3, 99, 4):
        drafts.append([])
        llm.generate(
            {"prompt_token_ids": random.Random(length).choices(range(500), k=length)}, settings, use_tqdm=False
        )
    return {"drafts": drafts}


if __name__ == "__main__":
    series.main(*sys.argv[1:], study)
