"""Where a file has its MTP blocks. They follow the model's layers, and `block_count` counts both."""

from dataclasses import replace

from gguf_core.extensions import Hyperparameters, ModelFiles, draft_blocks


def declared_blocks(files: ModelFiles) -> range:
    return draft_blocks(Hyperparameters(files))


def without_trunk(files: ModelFiles) -> ModelFiles:
    """The same files with the tensors of the MTP blocks alone."""
    blocks = declared_blocks(files)

    def is_held(name: str) -> bool:
        kind, _, rest = name.partition(".")
        index = rest.partition(".")[0]
        return kind == "blk" and index.isdecimal() and len(index) < 10 and int(index) in blocks

    return replace(files, tensors={name: tensor for name, tensor in files.tensors.items() if is_held(name)})


def holds_blocks(files: ModelFiles) -> bool:
    """The converter declares the blocks that a config names, even if the checkpoint lacks them."""
    return bool(without_trunk(files).tensors)
