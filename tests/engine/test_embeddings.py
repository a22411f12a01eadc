"""A file whose metadata names a pooling type serves /v1/embeddings."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.config import PoolerConfig

from gguf_core.errors import GGUFError
from tests.engine.references import rms_gap, twin_checkpoint
from tests.engine.running import best_dtype, serve
from tests.support import Contents, checkpoint, model_file

MODEL = "_qwen3_embedding"
TEXTS = ["The capital of France is Paris.", "a", "Instruct: find it\nQuery: what is a block of weights? " * 12]


def with_keys(folder, **keys):
    contents = Contents.read(model_file("qwen3", "Q4_K_M"))
    contents.metadata |= {f"qwen3.{key}": value for key, value in keys.items()}
    return contents.write(folder / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_match_the_dense_twin(pooling, tmp_path):
    path = model_file(MODEL, "Q4_K_M") if pooling == "last" else with_keys(tmp_path, pooling_type=1)
    with serve(path, tmp_path, dtype=(dtype := best_dtype("qwen3")), enforce_eager=True) as server:
        reply = server.client.embeddings.create(model=server.model, input=TEXTS)
    ours = [torch.tensor(item.embedding) for item in reply.data]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint(MODEL if pooling == "last" else "qwen3"))
    twin, prompts = twin_checkpoint(path, tmp_path / "twin"), tokenizer(TEXTS).input_ids
    assert reply.usage.prompt_tokens == sum(map(len, prompts))

    @torch.no_grad()
    def reference(dtype):
        model = AutoModelForCausalLM.from_pretrained(
            twin, dtype=dtype, attn_implementation="eager", use_kernels=False
        ).model
        states = [model(torch.tensor([ids])).last_hidden_state[0].float() for ids in prompts]
        return [torch.nn.functional.normalize(x[-1] if pooling == "last" else x.mean(0), dim=0) for x in states]

    exact = reference(torch.float32)
    allowed = 1e-6 if dtype == "float32" else 2 * rms_gap(reference(torch.bfloat16), exact)
    print(f"RMS gap: {rms_gap(ours, exact):.1e}, of {allowed:.1e} allowed")
    assert rms_gap(ours, exact) <= allowed


@pytest.mark.parametrize(("number", "arguments", "pooling"), [
    (3, {}, "LAST"),
    (2, {}, "CLS"),
    (1, {"pooler_config": PoolerConfig(use_activation=False)}, "MEAN"),
    (3, {"pooler_config": PoolerConfig(pooling_type="MEAN")}, "MEAN"),
    (3, {"runner": "generate"}, None),
    (0, {}, None),
    (0, {"runner": "pooling"}, "LAST"),
])  # fmt: skip
def test_the_file_chooses_the_pooling_unless_the_user_does(configure, number, arguments, pooling, tmp_path):
    config = configure(with_keys(tmp_path, pooling_type=number), **arguments).model_config
    assert config.runner_type == ("pooling" if pooling else "generate")
    if pooling:
        assert config.pooler_config.seq_pooling_type == pooling
        assert (config.pooler_config.use_activation is False) == (number == 1)


@pytest.mark.parametrize(("keys", "cause"), [
    ({"pooling_type": 4}, "the pooling type 4 is not supported"),
    ({"pooling_type": 1, "attention.causal": False}, "its attention is not causal"),
])  # fmt: skip
def test_other_kinds_of_embedding_model_are_refused(configure, keys, cause, tmp_path):
    with pytest.raises(GGUFError, match=cause):
        configure(with_keys(tmp_path, **keys))
