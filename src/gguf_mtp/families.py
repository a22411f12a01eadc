"""What each family's MTP layer is made of. To add a family, add its architectures to `DRAFTERS`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from gguf_core.extensions import Config, Entry, ModelFiles, Tensor, Unused, find_family, minus_one

FINAL_NORM = "output_norm.weight"


@dataclass(frozen=True)
class Drafter:
    count_key: str
    """The key of config.json from which vLLM takes the number of MTP layers."""
    table: Callable[[Config, int, ModelFiles], Iterable[Entry]]
    """The tensors of the MTP blocks, given the model's config, the number of blocks, and the files that hold them."""


def _qwen_table(config: Config, count: int, files: ModelFiles) -> Iterator[Entry]:
    """Qwen's checkpoints have the blocks under `mtp`, with one projection and one set of norms for all."""
    first, hidden = config["num_hidden_layers"], config["hidden_size"]
    config = config | {"layer_types": [*config["layer_types"], *["full_attention"] * count]}
    for index in range(count):
        for entry in _layer(config, first + index, files):
            if isinstance(entry, Tensor):
                name = entry.checkpoint.removeprefix(f"model.layers.{first + index}.")
                entry = replace(entry, checkpoint=f"mtp.layers.{index}.{name}")
            yield entry
    yield Tensor(f"blk.{first}.nextn.eh_proj.weight", "mtp.fc.weight", (hidden, 2 * hidden))
    for gguf, module in zip(_norms(first, files), ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), strict=True):
        yield Tensor(gguf, f"mtp.{module}.weight", (hidden,), values=minus_one)
    yield from _own_tables(first)
    yield from (Unused(f"blk.{first + index}.nextn.") for index in range(1, count))  # copies of the tensors above


def _deepseek_table(config: Config, count: int, files: ModelFiles) -> Iterator[Entry]:
    """DeepSeek's and GLM's checkpoints have each block as one more layer, with its own projection and norms."""
    first, hidden = config["num_hidden_layers"], config["hidden_size"]
    for index in range(first, first + count):
        yield from _layer(config, index, files)
        layer = f"model.layers.{index}"
        yield Tensor(f"blk.{index}.nextn.eh_proj.weight", f"{layer}.eh_proj.weight", (hidden, 2 * hidden), dense=True)
        for gguf, module in zip(_norms(index, files), ("enorm", "hnorm", "shared_head.norm"), strict=True):
            yield Tensor(gguf, f"{layer}.{module}.weight", (hidden,))
        yield from _own_tables(index)


def _layer(config: Config, index: int, files: ModelFiles) -> Iterator[Entry]:
    """Each block is an ordinary layer that follows the model's last."""
    family = find_family(files)
    longer = config | {"num_hidden_layers": index + 1, DRAFTERS[family.architecture].count_key: 0}
    return (entry for entry in family.table(longer) if entry.gguf.startswith(f"blk.{index}."))


def _norms(index: int, files: ModelFiles) -> tuple[str, str, str]:
    """Those of the embedding, of the model's state, and of the block's output. As in llama.cpp, the last may lack."""
    embedding, state, last = (f"blk.{index}.nextn.{name}.weight" for name in ("enorm", "hnorm", "shared_head_norm"))
    return embedding, state, last if last in files.tensors else FINAL_NORM


def _own_tables(index: int) -> Iterator[Entry]:
    """vLLM puts the model's embedding and head in their place, as it does for a checkpoint."""
    return (Unused(f"blk.{index}.nextn.{table}.weight") for table in ("embed_tokens", "shared_head_head"))


DRAFTERS = {
    **dict.fromkeys(("qwen35", "qwen35moe"), Drafter("mtp_num_hidden_layers", _qwen_table)),
    "qwen3next": Drafter("num_nextn_predict_layers", _qwen_table),
    **dict.fromkeys(("glm4moe", "deepseek2"), Drafter("num_nextn_predict_layers", _deepseek_table)),
}
