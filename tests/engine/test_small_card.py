"""A full-size model on a 24 GB card. The test takes the rest of the GPU's memory, so run nothing beside it."""

import pytest
import torch

from benchmarks.synthetic import synthetic_file
from tests.engine.running import TEST_LIMITS, serve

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


@pytest.mark.parametrize("drafter", [None, {"method": "mtp", "num_speculative_tokens": 3}], ids=["plain", "mtp"])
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
