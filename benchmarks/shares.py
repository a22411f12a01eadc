"""The packed weights that the fullest tensor-parallel rank holds, over an equal share of their size in the file.

python -m benchmarks.shares [qwen35-27b ...] [--ranks 2 4 8]

vLLM builds each rank's model without memory, and the sizes are those of the layouts that a GPU would allocate.
A rank holds more than its share where it repeats a key-value head, the scales of a block that it cuts, or padding.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks import synthetic
from gguf_core.engine.packed import PackedMatrix
from tools.ranks import numbered, one_process

TARGETS = {"qwen35-27b": 1.10, "qwen35-35b-a3b": 1.25}


def packed_matrices(config: Any, rank: int, ranks: int) -> list[PackedMatrix]:
    config.compilation_config.static_forward_context.clear()  # where each model registers its layers by name
    with numbered(rank, ranks), set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
    methods = {vars(layer).get("quant_method") for layer in model.modules()} - {None}
    return [matrix for method in methods for matrix in vars(method).values() if isinstance(matrix, PackedMatrix)]


def fullest_share(config: Any, ranks: int) -> tuple[int, float]:
    """The most bytes on one rank, and their ratio to an equal share."""
    held = [packed_matrices(config, rank, ranks) for rank in range(ranks)]
    tensors = {piece.weight.source for matrix in held[0] for piece in matrix.pieces}
    most = max(sum(matrix.layout.packed_bytes for matrix in matrices) for matrices in held)
    return most, most * ranks / sum(tensor.nbytes for tensor in tensors)


def measure(shape: synthetic.Shape, rank_counts: list[int]) -> list[tuple[int, float]]:
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write(shape, path := Path(folder, "model.gguf"), hollow=True)
        arguments = EngineArgs(model=str(path), max_model_len=1024, enforce_eager=True, skip_tokenizer_init=True)
        with one_process(config := arguments.create_engine_config()):
            return [fullest_share(config, ranks) for ranks in rank_counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(TARGETS), help=", ".join(synthetic.MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    arguments = parser.parse_args()
    results = {name: measure(synthetic.MODELS[name], arguments.ranks) for name in arguments.models}
    print("| Model |", *(f"{ranks} ranks |" for ranks in arguments.ranks), "Target |")
    print("|---" * (len(arguments.ranks) + 2) + "|")
    for name, shares in results.items():
        target = f"{TARGETS[name]:.2f}x" if name in TARGETS else ""
        print(f"| {name} |", *(f"{most / 2**30:.2f} GiB, {ratio:.3f}x |" for most, ratio in shares), f"{target} |")
    sys.exit(any(ratio > TARGETS.get(name, ratio) for name, shares in results.items() for _, ratio in shares))


if __name__ == "__main__":
    main()
