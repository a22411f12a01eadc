"""GPT-2: learnt positions and LayerNorm. Its checkpoints have each matrix transposed."""

from collections.abc import Iterator

from gguf_core import decoder
from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config, Entry, Family, Saved, Tensor, within
from gguf_core.transforms import transposed


def build_config(model: Hyperparameters) -> Config:
    config = decoder.decoder_config(model, "GPT2LMHeadModel", "gpt2", rms=False)
    del config["rope_parameters"], config["hidden_act"]
    # The converter writes four times the width, whatever the model has.
    up = model.header.tensors.get("blk.0.ffn_up.weight")
    width = up.shape[0] if up and up.shape[0] != 4 * config["hidden_size"] else None
    epsilon = config.pop("layer_norm_eps")
    return config | {"layer_norm_epsilon": epsilon, "n_inner": width, "activation_function": "gelu_new"}


def build_table(config: Config) -> Iterator[Entry]:
    hidden, tokens = config["hidden_size"], config["vocab_size"]
    yield Tensor(decoder.EMBEDDING, "transformer.wte.weight", (tokens, hidden))
    yield Tensor("position_embd.weight", "transformer.wpe.weight", (config["max_position_embeddings"], hidden))
    for index in range(config["num_hidden_layers"]):
        yield from within(f"blk.{index}.", f"transformer.h.{index}.", _layer(hidden, config["n_inner"] or 4 * hidden))
    yield from decoder.layer_norm("output_norm", "transformer.ln_f", hidden)
    if not config["tie_word_embeddings"]:
        yield Tensor(decoder.HEAD, "lm_head.weight", (tokens, hidden))


def _layer(hidden: int, width: int) -> Iterator[Entry]:
    yield from decoder.layer_norm("attn_norm", "ln_1", hidden)
    yield from decoder.layer_norm("ffn_norm", "ln_2", hidden)
    for gguf, module, shape in (
        ("attn_qkv", "attn.c_attn", (3 * hidden, hidden)),
        ("attn_output", "attn.c_proj", (hidden, hidden)),
        ("ffn_up", "mlp.c_fc", (width, hidden)),
        ("ffn_down", "mlp.c_proj", (hidden, width)),
    ):
        saved = {Saved(f"{module}.weight", transposed): f"{gguf}.weight"}
        yield from decoder.saved_as(decoder.linear(gguf, module, shape, bias=True), saved)


FAMILIES = [Family("gpt2", build_config, build_table)]
