"""Sleep, offloading and prefix caching leave the output as it is, and what cannot work is refused by name."""

import functools
from types import SimpleNamespace

import pytest
import torch
from vllm.triton_utils import HAS_TRITON

from gguf_core.errors import GGUFError
from tests.engine.drafting import mtp
from tests.engine.references import assert_matches, assert_same_scores, logprobs, rms_gap, twin_checkpoint
from tests.engine.running import ON_GPU, best_dtype, probe_steps, side_by_side
from tests.support import dense_twin, mixed_file, model_file
from tests.support.adapters import LINEAR

slow, gpu = pytest.mark.slow, pytest.mark.gpu
DRAFTS = mtp(2) if HAS_TRITON else None  # without Triton, vLLM neither reloads a drafter nor caches prefixes with one


@slow
@pytest.mark.parametrize(("family", "arguments"), [
    ("qwen35moe", {"speculative_config": DRAFTS}),
    # With LoRA, vLLM 0.36 reloads in another way.
    ("llama", {"enable_lora": True, "lora_target_modules": LINEAR, "enforce_eager": True}),
], ids=["qwen35moe", "llama"])  # fmt: skip
def test_sleeping_and_waking_change_nothing(family, arguments, tmp_path):
    path, dtype = mixed_file(family), best_dtype(family)
    # vLLM insists that the card's free memory grows, so the cache must outweigh what other engines take meanwhile.
    sleeping = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 6 << 30} if ON_GPU else {}
    steps = {"base": ["base"], "level 1": ["woken", 1], "level 2": ["woken", 2]}
    findings = probe_steps(path, tmp_path, steps, dtype=dtype, **sleeping, **arguments)
    assert_matches(findings["base"], twin_checkpoint(path, tmp_path / "twin"), dtype)
    for woken in (findings["level 1"], findings["level 2"]):
        assert woken["after"] == woken["before"]
        assert_same_scores(woken, findings["base"])
        assert woken["freed_bytes"] or not ON_GPU
    assert findings["compiled_late"] == []


@slow
def test_a_hybrid_answers_a_lone_prompt_of_one_token(tmp_path):
    path = model_file("qwen35", "Q4_K_M")
    findings = probe_steps(path, tmp_path, {"lone": ["batched", [1], [1], [1]]}, dtype="bfloat16")
    assert_matches(findings["lone"], twin_checkpoint(path, tmp_path / "twin"), "bfloat16")


def offloaded(findings):
    (parameters,) = findings["ranks"]
    return {name for name, found in parameters.items() if found["packed"] and found["offloaded"]}


@slow
@gpu
def test_offloading_changes_nothing(tmp_path):
    """Eager engines, since two compilations need not round alike."""
    modes = {
        "resident": {},
        "layers": {"cpu_offload_gb": 1},
        "experts": {"cpu_offload_gb": 1, "cpu_offload_params": ["experts"]},
        "copied": {"cpu_offload_gb": 1, "env": {"VLLM_WEIGHT_OFFLOADING_DISABLE_UVA": "1"}},
        "prefetched": {"offload_group_size": 1},
    }
    start = functools.partial(probe_steps, mixed_file("qwen3moe"), enforce_eager=True)
    starts = [functools.partial(start, tmp_path / name, **arguments) for name, arguments in modes.items()]
    findings = dict(zip(modes, side_by_side(*starts), strict=True))
    for name in modes:
        print(name, "compiled late:", findings[name]["compiled_late"])
        assert_same_scores(findings[name]["base"], findings["resident"]["base"])
    assert not any(found["compiled_late"] for found in findings.values())
    layers = {name for name, found in findings["resident"]["ranks"][0].items() if found["packed"] and "layers" in name}
    assert offloaded(findings["resident"]) == set()
    assert offloaded(findings["layers"]) == offloaded(findings["copied"]) == layers
    assert offloaded(findings["experts"]) == {name for name in layers if ".experts." in name} != set()
    assert "PrefetchOffloader" in findings["prefetched"]["log"]


@slow
@gpu
def test_offloaded_experts_run_in_cuda_graphs(tmp_path):
    path = mixed_file("qwen35moe")
    findings = probe_steps(path, tmp_path, cpu_offload_gb=1, cpu_offload_params=["experts"])
    assert_matches(findings["base"], twin_checkpoint(path, tmp_path / "twin"), "bfloat16")
    assert len(offloaded(findings)) == 8
    assert findings["compiled_late"] == []


@slow
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_a_long_chat_hits_the_prefix_cache_and_scores_as_without_it(cache, tmp_path):
    """With an fp8 cache, the engine that does not cache prefixes serves the dense twin."""
    path, lengths = model_file("qwen35", "Q4_K_M"), [31_000 if ON_GPU else 1_200, 700, 40, 300]
    arguments = {
        "max_model_len": 32_768 if ON_GPU else 4096,
        "hf_overrides": {"max_position_embeddings": 32_768},
        "kv_cache_memory_bytes": 1 << 30,
        "kv_cache_dtype": cache,
        "attention_backend": "TRITON_ATTN" if ON_GPU and cache == "fp8" else None,
    }
    steps = {"chat": ["chat", lengths]}
    chat = probe_steps(path, tmp_path / "chat", steps, speculative_config=DRAFTS, disable_log_stats=False, **arguments)
    steps = {"replay": ["replayed", tmp_path / "chat" / "findings.pt"]}
    other = dense_twin(path) if cache == "fp8" else path
    replay = probe_steps(
        other, tmp_path / "replay", steps, enable_prefix_caching=False, enforce_eager=True, **arguments
    )

    turns = chat["chat"]["turns"]
    print("Cached:", *(f"{turn['cached']} of {len(turn['prompt'])}" for turn in turns))
    assert turns[0]["cached"] == 0
    assert all(turn["cached"] >= lengths[0] * (0.95 if ON_GPU else 0.5) for turn in turns[1:])
    assert bool(chat["chat"]["drafts"]) == bool(DRAFTS)
    # What bf16 costs the reference does not depend on the length, so the end of the chat is enough to measure it.
    twin, ending = (
        twin_checkpoint(path, tmp_path / "twin"),
        {"sequences": [(torch.tensor(turns[-1]["prompt"][-600:]), None)]},
    )
    allowed = 2 * rms_gap(logprobs(twin, ending, torch.bfloat16), logprobs(twin, ending))
    gaps = [rms_gap([turn["scores"]], [scores]) for turn, scores in zip(turns, replay["replay"]["scores"], strict=True)]
    print("RMS gap of each turn:", *(f"{gap:.4f}" for gap in gaps), f"of {allowed:.4f} allowed")
    assert max(gaps) <= allowed
    assert chat["compiled_late"] == []


@pytest.mark.parametrize(("arguments", "cause"), [
    ({"enable_eplb": True}, "--enable-eplb does not work with quantized experts"),
    ({"enable_elastic_ep": True}, "--enable-elastic-ep does not work"),
    ({"enable_dbo": True}, "--enable-dbo does not work"),
    ({"all2all_backend": "deepep_low_latency"}, "--all2all-backend deepep_low_latency does not work"),
    ({"enable_expert_parallel": True, "data_parallel_size": 8}, "cannot share 6 experts among 8 ranks"),
    ({"enable_lora": True, "lora_target_modules": ["o_proj", "experts"]}, "LoRA cannot adapt quantized experts"),
    ({"hf_overrides": {"head_dtype": "float32"}}, "head_dtype in --hf-overrides does not fit a quantized head"),
    ({"speculative_config": mtp(1) | {"draft_lm_head_quantization": "fp8"}}, "draft_lm_head_quantization does not fit"),
    ({"convert": "classify"}, "--convert classify needs a classifier"),
    ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config cannot update"),
    ({"quantization_config": {"linear": "fp8_per_tensor"}}, "--quantization-config does not fit"),
], ids=lambda value: next(reversed(value)) if isinstance(value, dict) else "")  # fmt: skip
def test_what_cannot_work_is_refused_by_name(configure, arguments, cause):
    with pytest.raises(GGUFError, match=cause):
        configure(model_file("qwen35moe", "Q4_K_M"), **arguments)


@pytest.mark.skipif(HAS_TRITON, reason="faults of the CPU back end")
@pytest.mark.parametrize(("flag", "cause"), [
    ("pipeline_parallel_size", "first request of a pipeline with --enforce-eager"),
    ("data_parallel_size", "cannot share experts under --data-parallel-size"),
])  # fmt: skip
def test_what_would_fail_at_the_first_request_on_a_cpu_is_refused(configure, flag, cause):
    with pytest.raises(GGUFError, match=cause):
        configure(model_file("qwen3moe"), **{flag: 2})


@pytest.mark.skipif(HAS_TRITON, reason="a fault of the CPU back end")
def test_a_pipeline_with_a_drafter_is_refused_on_a_cpu(configure):
    with pytest.raises(GGUFError, match="cannot start a pipeline with a drafter"):
        configure(model_file("qwen35"), pipeline_parallel_size=2, enforce_eager=False, speculative_config=mtp(1))


@pytest.mark.skipif(HAS_TRITON, reason="a fault of the CPU back end")
def test_drafted_positions_are_sampled_with_their_requests_settings(load):
    from vllm.v1.sample import rejection_sampler

    load(model_file("qwen35", "Q4_K_M"), speculative_config=mtp(2))
    settings = SimpleNamespace(all_greedy=False, temperature=torch.tensor([0.5, 4.0, 0.0]), top_p=None)
    settings.top_k = torch.tensor([2, 1, 3], dtype=torch.int32)
    logits, ends = torch.tensor([[1.0, 2.0, 3.0]] * 3), torch.tensor([2, 2, 3], dtype=torch.int32)
    expected = torch.tensor([[-torch.inf, 4, 6], [-torch.inf, 4, 6], [1, 2, 3]])
    assert torch.equal(rejection_sampler.apply_sampling_constraints(logits, ends, settings), expected)


def test_a_float_file_keeps_what_only_quantized_weights_rule_out(configure):
    config = configure(model_file("qwen3moe"), enable_lora=True, hf_overrides={"head_dtype": "float32"})
    assert config.lora_config.target_modules is None
    assert config.model_config.head_dtype == torch.float32


def test_float_experts_with_biases_are_not_taken_for_quantized(configure):
    assert configure(model_file("gptoss", "BF16"), enable_lora=True).lora_config.target_modules is None


def test_a_quantized_head_is_recognised_whatever_the_checkpoint_calls_it(configure):
    with pytest.raises(GGUFError, match="head_dtype in --hf-overrides does not fit"):
        configure(model_file("gpt2", "Q4_K_M"), hf_overrides={"head_dtype": "float32"})


@gpu
def test_float32_is_refused_for_quantized_experts_on_a_gpu(configure):
    with pytest.raises(GGUFError, match="quantized experts do not run in float32"):
        configure(model_file("qwen3moe", "Q4_K_M"), dtype="float32")
