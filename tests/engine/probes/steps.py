"""Take the steps in GGUF_TEST_STEPS, and save what each one finds.

That is a JSON object, from a name to a function of this file and its arguments.
"""

import functools
import json
import os
import random
import sys
import zlib
from types import SimpleNamespace

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from tests.engine.probes.scores import score, watch_compiler

REPLY_TOKENS = 8


def base(llm):
    return {"sequences": score(llm)}


def batched(llm, *batches):
    return {"sequences": score(llm, batches)}


def adapted(llm, number, path):
    generate = functools.partial(llm.generate, lora_request=LoRARequest(f"adapter{number}", number, path))
    return {"sequences": score(SimpleNamespace(generate=generate, llm_engine=llm.llm_engine))}


def beside(llm, number, path):
    """Without an adapter, in batches that also hold a request with one."""

    def generate(prompts, settings, **options):
        adapters = [*[None] * len(prompts), LoRARequest(f"adapter{number}", number, path)]
        return llm.generate([*prompts, prompts[-1]], settings, lora_request=adapters, **options)[:-1]

    return {"sequences": score(SimpleNamespace(generate=generate, llm_engine=llm.llm_engine))}


def woken(llm, level):
    before = llm.collective_rpc(_checksums)
    llm.sleep(level)
    (freed,) = llm.collective_rpc(_overwrite_freed_memory)
    llm.wake_up()
    if level == 2:
        llm.collective_rpc(_scramble)
        llm.collective_rpc("reload_weights")
    return base(llm) | {"freed_bytes": freed, "before": before, "after": llm.collective_rpc(_checksums)}


def _overwrite_freed_memory(worker):
    """So that nothing survives by chance. vLLM does not sleep on a CPU."""
    if not torch.cuda.is_available():
        return 0
    from vllm.device_allocator.cumem import CuMemAllocator

    freed = sum(data.handle[1] for data in CuMemAllocator.get_instance().pointer_to_data.values() if data.is_asleep)
    torch.full((freed,), 0xFF, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return freed


def _parameters(worker):
    """The model's and its drafter's."""
    models = (worker.get_model(), worker.get_draft_model())
    return [parameter.data for model in models if model is not None for parameter in model.parameters()]


def _checksums(worker):
    return [zlib.crc32(data.cpu().flatten().view(torch.uint8).numpy()) for data in _parameters(worker)]


def _scramble(worker):
    """vLLM keeps the parameters that share an allocation with something else, which in a tiny model is most."""
    for data in _parameters(worker):
        data.fill_(111)


def chat(llm, lengths):
    """Each turn adds that many random tokens to all that was said before, the model's replies included."""
    generator, said, turns = random.Random(0), [], []
    for length in lengths:
        said += generator.choices(range(500), k=length)
        (result,) = llm.generate({"prompt_token_ids": said}, _greedy(REPLY_TOKENS), use_tqdm=False)
        reply = list(result.outputs[0].token_ids)
        turns.append({"prompt": said, "reply": reply, "cached": result.num_cached_tokens, "scores": _scores(result)})
        said = said + reply
    counters = {metric.name: metric for metric in llm.get_metrics()}
    drafts = counters.get("vllm:spec_decode_num_drafts")
    return {"turns": turns, "drafts": drafts.value if drafts else 0}


def replayed(llm, path):
    """The scores of the replies in another engine's findings, each step from a prompt of its own."""
    scores = []
    for turn in torch.load(path)["chat"]["turns"]:
        prompts = [{"prompt_token_ids": turn["prompt"] + turn["reply"][:step]} for step in range(REPLY_TOKENS)]
        scores.append(torch.cat([_scores(result) for result in llm.generate(prompts, _greedy(1), use_tqdm=False)]))
    return {"scores": scores}


def _greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=-1)


def _scores(result):
    return torch.tensor([[step[token].logprob for token in range(len(step))] for step in result.outputs[0].logprobs])


def describe(model):
    """For each parameter of a rank: its size, whether it is packed, and whether it lies in the CPU's memory."""
    return {
        name: {
            "bytes": parameter.nbytes,
            "packed": parameter.dtype == torch.uint8,
            "offloaded": parameter.is_cpu or getattr(parameter, "_vllm_is_uva_offloaded", False),
        }
        for name, parameter in model.named_parameters()
    }


def main(arguments, output):
    compiled = watch_compiler() if torch.cuda.is_available() else []
    llm = LLM(**json.loads(arguments), max_logprobs=-1)
    warmed, findings = len(compiled), {"ranks": llm.apply_model(describe)}
    for name, (step, *settings) in json.loads(os.environ["GGUF_TEST_STEPS"]).items():
        findings[name] = globals()[step](llm, *settings)
    torch.save(findings | {"compiled_late": compiled[warmed:]}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
