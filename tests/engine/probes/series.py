"""Several engines, one after another in one process, on the same tokens.

Each item of the argument "series" changes the other arguments for one engine. That saves all imports but one.
"""

import json
import sys

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from tests.engine.probes.scores import describe

PROMPT_LENGTHS = [(400, 90, 33), (17,), (3,)]
NEW_TOKENS = 12


def by_token(steps):
    """[steps, vocabulary] from vLLM's flat lists, in which each step has its own token and then all of them."""
    width = steps.end_indices[-1] - steps.start_indices[-1]
    tokens, values = (torch.tensor(flat).view(-1, width) for flat in (steps.token_ids, steps.logprobs))
    return torch.full((len(tokens), int(tokens.max()) + 1), torch.nan).scatter(1, tokens, values)


def score(llm):
    """As in `scores.py`, but the reply is forced, so that it is the same in every engine."""
    generator = torch.Generator().manual_seed(0)
    settings = {
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "detokenize": False,
        "logprobs": -1,
        "prompt_logprobs": -1,
    }
    sequences = []
    for lengths in PROMPT_LENGTHS:
        prompts = [{"prompt_token_ids": torch.randint(500, (n,), generator=generator).tolist()} for n in lengths]
        forced = [
            SamplingParams(temperature=0, flat_logprobs=True, allowed_token_ids=[100 + n], **settings) for n in lengths
        ]
        for result in llm.generate(prompts, forced, use_tqdm=False):
            (reply,) = result.outputs
            logprobs = torch.cat([by_token(result.prompt_logprobs), by_token(reply.logprobs)])
            sequences.append((torch.tensor([*result.prompt_token_ids, *reply.token_ids]), logprobs))
    return {"sequences": sequences}


def examine(arguments, study):
    llm = LLM(**arguments, max_logprobs=-1)
    findings = study(llm)
    if llm.llm_engine.vllm_config.parallel_config.world_size == 1:
        findings |= llm.apply_model(describe)[0]
    llm.llm_engine.engine_core.shutdown()
    return findings


def main(arguments, output, study=score):
    shared, series = json.loads(arguments), []
    for changes in shared.pop("series"):
        series.append(examine(shared | changes, study))
        cleanup_dist_env_and_memory()
    torch.save({"series": series}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
