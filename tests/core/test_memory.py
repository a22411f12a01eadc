from gguf_core.memory import cache_bytes


def test_only_full_attention_grows_with_the_context():
    kinds = ["linear_attention", "sliding_attention", "full_attention", "full_attention"]
    config = {"layer_types": kinds, "num_kv_shared_layers": 1, "sliding_window": 8}
    config |= {"num_key_value_heads": 4, "head_dim": 64, "num_global_key_value_heads": 1, "global_head_dim": 128}
    assert cache_bytes(config, 10) == 10 * (4 * 64 + 128) * 4
    assert cache_bytes(config, 9001) - cache_bytes(config, 9000) == 128 * 4
