"""A full-size model on a 24 GB card. The test takes the rest of the GPU's memory, so run nothing beside it."""

from dataclasses import replace

import pytest
import torch

import gguf_kernels
from benchmarks.projector import TowerShape, write_projector
from benchmarks.synthetic import MODELS, synthetic_file, write
from tests.engine.drafting import mtp
from tests.engine.running import TEST_LIMITS, serve
from tests.support.seeing import encoded, picture, question
from tools.random_weights import BY_NAME, random_rows

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture
def card_of_23_gib():
    spare = torch.cuda.mem_get_info()[0] - (23 << 30)
    if spare < 0:
        pytest.skip("needs 23 GiB of free GPU memory")
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    yield
    del ballast
    torch.cuda.empty_cache()


def test_a_table_in_host_memory_gives_the_same_rows():
    from gguf_core.engine.sparing import move_to_host

    entry, ids, table = BY_NAME["Q4_K"], torch.tensor([0, 4095, 77], device="cuda"), torch.nn.Module()
    packed = gguf_kernels.pack(random_rows(entry, 4096, 5120, device="cuda"), entry.type, (4096, 5120))
    expected = gguf_kernels.embedding(ids, packed, torch.bfloat16)
    table.weight = torch.nn.Parameter(packed.data.clone(), requires_grad=False)
    before = torch.cuda.memory_allocated()
    assert move_to_host([table]) == packed.data.nbytes <= before - torch.cuda.memory_allocated()
    moved = gguf_kernels.PackedWeight(table.weight, packed.layout)
    assert torch.equal(gguf_kernels.embedding(ids, moved, torch.bfloat16), expected)


@pytest.mark.parametrize("drafter", [None, mtp(3)], ids=["plain", "mtp"])
def test_the_27b_serves_with_no_other_flags(drafter, card_of_23_gib, tmp_path):
    with serve(
        synthetic_file("qwen35-27b"), tmp_path, speculative_config=drafter, **dict.fromkeys(TEST_LIMITS)
    ) as server:
        (model,) = server.client.models.list()
        assert 8192 <= model.max_model_len < 262144
        assert "Running at most" in server.log.read_text()
        # More requests than may run at once, and a prompt that fills a whole batch.
        prompts = [[7] * 8000, *([token] * 50 for token in range(64))]
        settings = {"max_tokens": 8, "extra_body": {"ignore_eos": True}}
        reply = server.client.completions.create(model=server.model, prompt=prompts, **settings)
        assert reply.usage.completion_tokens == 8 * len(prompts)


def test_a_prompt_that_fills_a_cuda_graph_fits_beside_a_full_cache(card_of_23_gib, tmp_path):
    """Wide attention and a small head, so that vLLM keeps little free for anything else."""
    write(replace(MODELS["qwen3-8b"], layers=2, heads=64, vocabulary=1024), tmp_path / "model.gguf")
    limits = dict.fromkeys(TEST_LIMITS) | {"max_num_seqs": 8, "max_num_batched_tokens": 4096}
    with serve(tmp_path / "model.gguf", tmp_path, **limits) as server:
        settings = {"max_tokens": 8, "extra_body": {"ignore_eos": True}}
        reply = server.client.completions.create(model=server.model, prompt=[7] * 2040, **settings)
        assert reply.usage.completion_tokens == 8


def test_the_27b_with_mtp_and_its_tower_answers_a_12_megapixel_photo(card_of_23_gib, tmp_path):
    (tmp_path / "model.gguf").symlink_to(synthetic_file("qwen35-27b"))
    write_projector(TowerShape(MODELS["qwen35-27b"].hidden), tmp_path / "mmproj-F16.gguf")
    with serve(tmp_path / "model.gguf", tmp_path, speculative_config=mtp(3), **dict.fromkeys(TEST_LIMITS)) as server:
        (model,) = server.client.models.list()
        print(f"The context is {model.max_model_len:,} tokens")
        assert "of embeddings in host memory" in server.log.read_text()
        photo = question("What is this?", encoded(picture(4000, 3000), "JPEG"))
        reply = server.chat(photo, max_tokens=16, logprobs=True, extra_body={"ignore_eos": True})
        assert 4000 < reply.usage.prompt_tokens < 4200
        assert [-13 < step.logprob <= 0 for step in reply.choices[0].logprobs.content] == [True] * 16
        assert server.metric("vllm:spec_decode_num_drafts_total") > 0
