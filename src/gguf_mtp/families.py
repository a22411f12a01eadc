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


def _qwen35_table(config: Config, count: int, files: ModelFiles) -> Iterator[Entry]:
    first, hidden = config["num_hidden_layers"], config["hidden_size"]
    layer_types = [*config["layer_types"], *["full_attention"] * count]
    longer = config | {"num_hidden_layers": first + count, "layer_types": layer_types, "mtp_num_hidden_layers": 0}
    # Each block is an ordinary layer that follows the model's last.
    for entry in find_family(files).table(longer):
        for index in range(count):
            if not entry.gguf.startswith(f"blk.{first + index}."):
                continue
            if isinstance(entry, Tensor):
                name = entry.checkpoint.removeprefix(f"model.layers.{first + index}.")
                entry = replace(entry, checkpoint=f"mtp.layers.{index}.{name}")
            yield entry

    nextn = f"blk.{first}.nextn."
    last_norm = f"{nextn}shared_head_norm.weight"
    yield Tensor(f"{nextn}eh_proj.weight", "mtp.fc.weight", (hidden, 2 * hidden))
    for gguf, module in {
        f"{nextn}enorm.weight": "pre_fc_norm_embedding",
        f"{nextn}hnorm.weight": "pre_fc_norm_hidden",
        last_norm if last_norm in files.tensors else FINAL_NORM: "norm",  # as in llama.cpp
    }.items():
        yield Tensor(gguf, f"mtp.{module}.weight", (hidden,), values=minus_one)
    # Copies of the model's embedding and head, and of the tensors above in later blocks.
    yield from (Unused(f"{nextn}{table}.weight") for table in ("embed_tokens", "shared_head_head"))
    yield from (Unused(f"blk.{first + index}.nextn.") for index in range(1, count))


DRAFTERS = dict.fromkeys(("qwen35", "qwen35moe"), Drafter("mtp_num_hidden_layers", _qwen35_table))
