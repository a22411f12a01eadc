"""Run `feature_probe.py`, and compare what engines have scored."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.engine.running import ON_GPU, probe

TWO_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}


def probe_steps(model, folder, steps=None, env=(), **arguments):
    """The findings of each step by its name. Without `steps` there is one, named "base"."""
    env = {"GGUF_TEST_STEPS": json.dumps(steps or {"base": ["base"]}, default=str), **dict(env)}
    return probe(model, folder, env, "feature_probe", **arguments)


def side_by_side(*starts):
    """The results of these functions, each of which starts an engine. On a CPU they take turns."""
    with ThreadPoolExecutor(len(starts) if ON_GPU else 1) as pool:
        return list(pool.map(lambda start: start(), starts))


def assert_same_scores(findings, expected, atol=0):
    """The same tokens, and the same log-probabilities of the whole vocabulary after each."""
    torch.testing.assert_close(findings["sequences"], expected["sequences"], rtol=0, atol=atol)
    pairs = zip(findings["sequences"], expected["sequences"], strict=True)
    print(f"Largest difference: {max((ours - theirs).abs().max() for (_, ours), (_, theirs) in pairs):.1e}")
