"""What transformers computes on a CPU, and how close an engine must come to it."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from gguf_core.engine.reading import checkpoint_tensors
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from tests.support import dense_twin


def twin_checkpoint(path, folder):
    """A checkpoint of the weights that the `gguf` package dequantizes from this file."""
    plan = plan_model(open_model(dense_twin(path)))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(plan.config))
    tensors = {name: values.clone() for weight in plan.weights.values() for name, values in checkpoint_tensors(weight)}
    if plan.config.get("enable_moe_block"):  # transformers reads Gemma 4's experts in no other form
        tensors = with_stacked_experts(tensors)
    save_file({name: values.contiguous() for name, values in tensors.items()}, folder / "model.safetensors")
    return folder


def with_stacked_experts(tensors):
    """transformers holds a layer's experts in two tensors."""
    tensors = dict(tensors)
    for module in [name.rsplit(".", 3)[0] for name in tensors if name.endswith(".experts.0.up_proj.weight")]:
        count = sum(name.startswith(f"{module}.") for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{index}.{part}_proj.weight") for index in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], dim=1), f"{module}.down_proj": down}
    return tensors


@torch.no_grad()
def logprobs(checkpoint, findings, dtype=torch.float32, **overrides):
    """transformers' log-probabilities for the sequences that the engine scored."""
    model, report = AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=dtype, attn_implementation="eager", use_kernels=False, output_loading_info=True, **overrides
    )
    assert not report["missing_keys"]
    return [model(ids[None, :-1]).logits[0].float().log_softmax(-1) for ids, _ in findings["sequences"]]


def engine_logprobs(findings):
    return [values for _, values in findings["sequences"]]


def rms_gap(first, second):
    return (torch.cat(first) - torch.cat(second)).square().mean().sqrt().item()


def assert_matches(findings, checkpoint, dtype, **overrides):
    """Within 1e-3 in float32. In bfloat16, within twice what that dtype costs the reference itself."""
    ours, exact = engine_logprobs(findings), logprobs(checkpoint, findings, **overrides)
    if dtype == "float32":
        torch.testing.assert_close(ours, exact, rtol=0, atol=1e-3)
        return
    allowed = 2 * rms_gap(logprobs(checkpoint, findings, torch.bfloat16, **overrides), exact)
    # The last steps of each sequence run other kernels than its prompt, and are too few to show in the whole.
    for part, steps in {"all": slice(None), "decoding": slice(-11, None)}.items():
        gap = rms_gap([values[steps] for values in ours], [values[steps] for values in exact])
        print(f"RMS gap of {part} steps: {gap:.4f}, of {allowed:.4f} allowed")
        assert gap <= allowed, part


def assert_same_scores(findings, expected, atol=0):
    """Of two engines: the same tokens, and the same log-probabilities of the whole vocabulary after each."""
    torch.testing.assert_close(findings["sequences"], expected["sequences"], rtol=0, atol=atol)
    pairs = zip(findings["sequences"], expected["sequences"], strict=True)
    print(f"Largest difference: {max((ours - theirs).abs().max() for (_, ours), (_, theirs) in pairs):.1e}")
