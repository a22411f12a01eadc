"""An engine's log-probabilities, its packed parameters and, on a GPU, the kernels that it runs."""

import json
import sys

import torch
from vllm import LLM, SamplingParams

# One batch above any switch to the dense GEMM, then smaller ones down to a lone sequence. All decode afterwards.
PROMPT_LENGTHS = [(600, 90, 33), (70, 41), (17,), (3,)]
NEW_TOKENS = 12
KEPT_TOKENS = 1024  # log-probabilities of a real vocabulary's other tokens would only take time


def score(llm, batches=PROMPT_LENGTHS):
    """For each sequence: its token ids, and the log-probabilities of the whole vocabulary after each but the last."""
    generator = torch.Generator().manual_seed(0)
    is_tiny = llm.llm_engine.model_config.get_vocab_size() <= KEPT_TOKENS
    count = -1 if is_tiny else None
    settings = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=count, prompt_logprobs=count
    )
    sequences = []
    for lengths in batches:
        prompts = [{"prompt_token_ids": torch.randint(500, (n,), generator=generator).tolist()} for n in lengths]
        for result in llm.generate(prompts, settings, use_tqdm=False):
            (reply,) = result.outputs
            steps = [*result.prompt_logprobs[1:], *reply.logprobs] if is_tiny else []
            logprobs = [[step[token].logprob for token in range(len(step))] for step in steps]
            sequences.append((torch.tensor([*result.prompt_token_ids, *reply.token_ids]), torch.tensor(logprobs)))
    return sequences


def describe(model):
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
    packed = [name for name, p in model.named_parameters(remove_duplicate=False) if p.dtype == torch.uint8]
    return {"weight_bytes": sum(storages.values()), "packed": packed}


def watch_compiler():
    """A list that grows by each of our kernels that Triton compiles or takes from its disk cache."""
    import triton

    compiled = []

    def note(src, **details):
        if src.fn.__module__.startswith("gguf_kernels"):
            compiled.append(f"{src.name} {src.constants}")

    triton.knobs.compilation.listener = note
    return compiled


def profile(llm):
    """The names of the GPU kernels of one short request."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        torch.cuda.synchronize()
    return sorted({event.name for event in profiler.events()})


def main(arguments, output):
    on_gpu = torch.cuda.is_available()
    compiled = watch_compiler() if on_gpu else []
    llm = LLM(**json.loads(arguments), max_logprobs=-1)
    warmed = len(compiled)
    findings = {"sequences": score(llm)}
    if llm.llm_engine.vllm_config.parallel_config.world_size == 1:  # else the model is in other processes
        findings |= llm.apply_model(describe)[0]
    if on_gpu:
        findings |= {"kernels": profile(llm), "compiled_early": compiled[:warmed], "compiled_late": compiled[warmed:]}
    torch.save(findings, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
