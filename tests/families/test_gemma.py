"""What Gemma's files leave out or spell in their own way. test_tables.py holds them to their checkpoints."""

import pytest
from transformers import AutoConfig

from gguf_core.errors import GGUFError
from gguf_core.families import config_of, find_family
from gguf_core.files import open_model
from gguf_core.header import read_header
from gguf_core.plan import plan_model
from gguf_core.tokenizer import chat_templates
from tests.families.configs import config_with
from tests.support import Contents, Tensor, model_file, vocab_file

SLIDING, FULL = "sliding_attention", "full_attention"
PUBLISHED_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
}


def loaded_with(name, changes):
    return AutoConfig.for_model(**config_with(name, changes))


@pytest.mark.parametrize(
    ("name", "sizes", "query_scalar", "global_layers"),
    [
        ("gemma2", (26, 2304, 9216, 8, 4, 256, 4096), 256, range(1, 26, 2)),  # 2B
        ("gemma2", (46, 4608, 36864, 32, 16, 128, 4096), 144, range(1, 46, 2)),  # 27B
        ("gemma3", (34, 2560, 10240, 8, 4, 256, 1024), 256, range(5, 34, 6)),  # 4B
        ("gemma3", (62, 5376, 21504, 32, 16, 128, 1024), 168, range(5, 62, 6)),  # 27B
        ("gemma3", (50, 5376, 21504, 32, 16, 128, 1024), 168, range(5, 50, 6)),  # the 27B with layers pruned
    ],
)
def test_published_sizes_get_their_attention_scale_and_window_pattern(name, sizes, query_scalar, global_layers):
    config = loaded_with(name, dict(zip(PUBLISHED_KEYS.values(), sizes, strict=True)))
    assert tuple(getattr(config, key) for key in PUBLISHED_KEYS) == sizes
    assert config.query_pre_attn_scalar == query_scalar
    assert [index for index, kind in enumerate(config.layer_types) if kind == FULL] == list(global_layers)
    assert (config.hidden_activation, str(config.dtype)) == ("gelu_pytorch_tanh", "torch.bfloat16")


def test_the_real_metadata_of_gemma4_26b_gives_its_published_config(tmp_path):
    contents = Contents.read(vocab_file("gemma-4"))
    contents.metadata = {key: value for key, value in contents.metadata.items() if not key.startswith("tokenizer.")}
    contents.tensors = {
        "token_embd.weight": Tensor.of([[0.0]] * 262144),
        "rope_freqs.weight": Tensor.of([1.0] * 64 + [1e30] * 192),
    }
    ours = AutoConfig.for_model(**config_of(read_header(contents.write(tmp_path / "26b.gguf"))))
    published = AutoConfig.for_model(
        "gemma4_text",
        architectures=["Gemma4ForCausalLM"],
        dtype="bfloat16",
        attention_k_eq_v=True,
        enable_moe_block=True,
        final_logit_softcapping=30.0,
        global_head_dim=512,
        head_dim=256,
        hidden_size=2816,
        hidden_size_per_layer_input=0,
        intermediate_size=2112,
        max_position_embeddings=262144,
        moe_intermediate_size=704,
        num_attention_heads=16,
        num_experts=128,
        num_global_key_value_heads=2,
        num_hidden_layers=30,
        num_key_value_heads=8,
        sliding_window=1024,
        top_k_experts=8,
    )
    assert ours.to_dict() == published.to_dict()


def test_the_first_gemma2_files_lack_the_caps_and_the_window():
    keys = ("attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window")
    config = loaded_with("gemma2", dict.fromkeys(keys))
    assert (config.attn_logit_softcapping, config.final_logit_softcapping, config.sliding_window) == (50, 30, 4096)


@pytest.mark.parametrize(
    ("changes", "layer_types"),
    [
        ({"attention.sliding_window": None}, [FULL] * 6),
        ({"attention.sliding_window_pattern": 3}, [SLIDING, SLIDING, FULL] * 2),
        ({"attention.sliding_window_pattern": [False, True] * 3}, [FULL, SLIDING] * 3),
    ],
)
def test_other_window_patterns(changes, layer_types):
    assert loaded_with("gemma3", changes).layer_types == layer_types


def test_the_first_gemma3_files_lack_the_base_of_sliding_layers():
    rope = loaded_with("gemma3", {"rope.freq_base_swa": None}).rope_parameters
    assert rope[SLIDING] == {"rope_type": "default", "rope_theta": 10000}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.sliding_window_pattern", [True, False]),
        ("attention.sliding_window_pattern", [False, True] * 2),
        ("attention.sliding_window_pattern", 0),
        ("attention.shared_kv_layers", 3),
        ("attention.shared_kv_layers", 5),
        ("attention.head_count_kv", [2, 1, 2, 1]),
        ("attention.head_count_kv", [2, 2]),
        ("feed_forward_length", [256, 512, 512, 512]),
        ("rope.dimension_count_swa", 64),
        ("rope.scaling.factor", 2.0),
    ],
)
def test_gemma4_metadata_that_vllm_would_misread_is_refused(key, value):
    with pytest.raises(GGUFError, match=f"gemma4.{key} "):
        loaded_with("gemma4", {key: value})


@pytest.mark.parametrize("divisors", [None, [1e30] * 96 + [1.0] * 32, [1.0] * 32 + [8.0] * 96, [1.0] * 64])
def test_other_rope_divisors_are_refused(divisors, tmp_path):
    contents = Contents.read(model_file("gemma4", "Q4_K_M"))
    del contents.tensors["rope_freqs.weight"]
    if divisors:
        contents.tensors["rope_freqs.weight"] = Tensor.of(divisors)
    with pytest.raises(GGUFError, match=r"rope_freqs\.weight"):
        plan_model(open_model(contents.write(tmp_path / "model.gguf")))


def test_keys_left_in_layers_that_share_them_are_skipped(tmp_path):
    original = model_file("gemma4", "Q4_K_M")
    contents = Contents.read(original)
    for name in ("attn_k", "attn_v", "attn_k_norm"):
        assert f"blk.3.{name}.weight" not in contents.tensors
        contents.tensors[f"blk.3.{name}.weight"] = contents.tensors[f"blk.1.{name}.weight"]
    plan = plan_model(open_model(contents.write(tmp_path / "model.gguf")))
    assert plan.weights.keys() == plan_model(open_model(original)).weights.keys()


def test_gemma2_with_a_head_that_vllm_would_ignore_is_refused(tmp_path):
    contents = Contents.read(model_file("gemma2", "Q4_K_M"))
    contents.tensors["output.weight"] = contents.tensors["token_embd.weight"]
    with pytest.raises(GGUFError, match=r"'output\.weight' is unknown"):
        plan_model(open_model(contents.write(tmp_path / "model.gguf")))


def test_gemma4_parser_flags_follow_its_published_template():
    header = read_header(vocab_file("gemma-4"))
    flags = find_family(header).parser_flags(chat_templates(header)["default"])
    assert flags == "--reasoning-parser gemma4 --tool-call-parser gemma4 --enable-auto-tool-choice"
