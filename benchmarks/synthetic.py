"""Write a GGUF with a real model's shapes, a real mix of types and random weights. It is good for timing only.

python -m benchmarks.synthetic qwen35-27b[:IQ4_XS] [FILE]
"""

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.mixes import MIXES
from tools.cache import cached


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    experts: int = 0
    tied: bool = False
    mix: str = "Q4_K_M"

    @property
    def is_hybrid(self) -> bool:
        """Three of four layers are gated delta nets, and one MTP block follows the last layer."""
        return self.delta_value_heads > 0


MODELS = {
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936),
    "qwen35-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 16, 48),
    "qwen35-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 16, 32, experts=256),
    "qwen35-4b": Shape("qwen35", 32, 2560, 9216, 16, 4, 256, 248320, 16, 32, tied=True),
    "gemma3-27b": Shape("gemma3", 62, 5376, 21504, 32, 16, 128, 262144, tied=True),
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


_DELTA_HEAD_SIZE, _CONVOLUTION_WIDTH, _ATTENTION_INTERVAL, _EXPERTS_USED = 128, 4, 4, 8
_LATER_NORMS = {"qwen3": ("ffn",), "gemma3": ("post_attention", "ffn", "post_ffw")}
_MIXED = Type.F16  # stands for the type that the mix will choose
_POOL_BLOCKS = 262_139  # a prime, so that a tensor's rows differ although its blocks repeat
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_MARKERS = ("vision_start", "vision_end", "image_pad", "video_pad", "im_start", "im_end")


def shape_of(name: str) -> Shape:
    """One of `MODELS`, and after a colon perhaps one of `MIXES`."""
    model, _, mix = name.partition(":")
    if model not in MODELS or (mix and mix not in MIXES):
        choices = f"{', '.join(MODELS)}, each with an optional :{', :'.join(MIXES)}"
        raise argparse.ArgumentTypeError(f"{name} is neither a file nor one of {choices}")
    return replace(MODELS[model], mix=mix or Shape.mix)


def synthetic_file(name: str) -> Path:
    """Written into the cache unless it is there."""
    model = shape_of(name)
    return cached(f"synthetic/{name}.gguf", lambda path: write(model, path))


def named_file(name: str) -> Path:
    return Path(name) if Path(name).is_file() else synthetic_file(name)


def write(model: Shape, path: Path, tokenizer: dict[str, Any] | None = None, hollow: bool = False) -> None:
    """`tokenizer` is metadata to use in place of the made-up vocabulary. A `hollow` file is zeros that take no disk."""
    tensors = list(list_tensors(model))
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in _hyperparameters(model).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{model.mix.replace('_XL', '_M')}"])
    if tokenizer is None:
        _add_tokenizer(writer, model)
    for key, value in (tokenizer or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    if hollow:
        os.truncate(path, path.stat().st_size + sum(tensor.nbytes + writer.data_alignment for tensor in tensors))
        return
    random = np.random.default_rng(0)
    pools = {kind: _random_blocks(kind) for kind in {tensor.type for tensor in tensors} - {Type.F32}}
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            if tensor.type == Type.F32:
                file.write(_random_floats(tensor, random).data)
            else:
                _write_blocks(file, pools[tensor.type], tensor.nbytes, random)


def list_tensors(model: Shape) -> Iterator[Tensor]:
    def typed(tensor: Tensor, role: str, index: int = 0) -> Tensor:
        return tensor._replace(type=Type[MIXES[model.mix](role, index, model.layers)])

    table = (model.vocabulary, model.hidden)
    yield typed(Tensor("token_embd.weight", table), "output" if model.tied else "token_embd")
    for index in range(model.layers + model.is_hybrid):
        for tensor in _block(model, index):
            named = tensor._replace(name=f"blk.{index}.{tensor.name}")
            yield typed(named, tensor.name.removesuffix(".weight"), index) if tensor.type == _MIXED else named
    yield Tensor("output_norm.weight", (model.hidden,))
    if not model.tied:
        yield typed(Tensor("output.weight", table), "output")


def _block(model: Shape, index: int) -> Iterator[Tensor]:
    is_mtp = index == model.layers
    is_delta_net = model.is_hybrid and not is_mtp and (index + 1) % _ATTENTION_INTERVAL
    yield Tensor("attn_norm.weight", (model.hidden,))
    yield from _delta_net(model) if is_delta_net else _attention(model)
    for norm in _LATER_NORMS.get(model.architecture, ("post_attention",)):
        yield Tensor(f"{norm}_norm.weight", (model.hidden,))
    if model.experts:
        yield Tensor("ffn_gate_inp.weight", (model.experts, model.hidden))
        yield from _feed_forward(model, "_exps", model.experts)
        yield Tensor("ffn_gate_inp_shexp.weight", (model.hidden,))
    yield from _feed_forward(model, "_shexp" if model.experts else "")
    if is_mtp:
        yield Tensor("nextn.eh_proj.weight", (model.hidden, 2 * model.hidden), _MIXED)
        yield from (Tensor(f"nextn.{name}norm.weight", (model.hidden,)) for name in ("e", "h", "shared_head_"))


def _attention(model: Shape) -> Iterator[Tensor]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    gates = queries if model.is_hybrid else 0
    yield Tensor("attn_q.weight", (queries + gates, model.hidden), _MIXED)
    yield Tensor("attn_k.weight", (keys, model.hidden), _MIXED)
    yield Tensor("attn_v.weight", (keys, model.hidden), _MIXED)
    yield Tensor("attn_output.weight", (model.hidden, queries), _MIXED)
    yield from (Tensor(f"attn_{part}_norm.weight", (model.head_size,)) for part in "qk")


def _delta_net(model: Shape) -> Iterator[Tensor]:
    heads = model.delta_value_heads
    values = heads * _DELTA_HEAD_SIZE
    channels = 2 * model.delta_key_heads * _DELTA_HEAD_SIZE + values
    yield Tensor("attn_qkv.weight", (channels, model.hidden), _MIXED)
    yield Tensor("attn_gate.weight", (values, model.hidden), _MIXED)
    yield from (Tensor(f"ssm_{part}.weight", (heads, model.hidden), _MIXED) for part in ("alpha", "beta"))
    yield from (Tensor(name, (heads,)) for name in ("ssm_a", "ssm_dt.bias"))
    yield Tensor("ssm_conv1d.weight", (channels, _CONVOLUTION_WIDTH))
    yield Tensor("ssm_norm.weight", (_DELTA_HEAD_SIZE,))
    yield Tensor("ssm_out.weight", (model.hidden, values), _MIXED)


def _feed_forward(model: Shape, suffix: str, *stack: int) -> Iterator[Tensor]:
    for part in ("gate", "up"):
        yield Tensor(f"ffn_{part}{suffix}.weight", (*stack, model.feed_forward, model.hidden), _MIXED)
    yield Tensor(f"ffn_down{suffix}.weight", (*stack, model.hidden, model.feed_forward), _MIXED)


def _hyperparameters(model: Shape) -> dict[str, Any]:
    values: dict[str, Any] = {
        "block_count": model.layers,
        "context_length": 40960,
        "embedding_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    for prefix in ("expert_", "expert_shared_") if model.experts else ("",):
        values[f"{prefix}feed_forward_length"] = model.feed_forward
    if model.experts:
        values |= {"expert_count": model.experts, "expert_used_count": _EXPERTS_USED}
    if model.architecture == "gemma3":
        values["attention.sliding_window"] = 1024
    if model.is_hybrid:
        values |= {
            "block_count": model.layers + 1,
            "nextn_predict_layers": 1,
            "context_length": 262144,
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.freq_base": 1e7,
            "rope.dimension_count": model.head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": _CONVOLUTION_WIDTH,
            "ssm.state_size": _DELTA_HEAD_SIZE,
            "ssm.group_count": model.delta_key_heads,
            "ssm.time_step_rank": model.delta_value_heads,
            "ssm.inner_size": model.delta_value_heads * _DELTA_HEAD_SIZE,
        }
    return values


def _add_tokenizer(writer: gguf.GGUFWriter, model: Shape) -> None:
    """Bytes, made-up words and Qwen's markers: enough for a server to answer a chat request."""
    markers, words = [f"<|{name}|>" for name in _MARKERS], [*sorted(ByteLevel.alphabet()), "Ġw"]
    words += [f"Ġw{index}" for index in range(len(words), model.vocabulary - len(markers))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35" if model.is_hybrid else "qwen2")
    writer.add_token_list(words + markers)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * len(markers))
    writer.add_token_merges(["Ġ w"])
    writer.add_eos_token_id(model.vocabulary - 1)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _random_floats(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    centre = -1 if tensor.name.endswith("ssm_a") else 1 if tensor.name.endswith("norm.weight") else 0
    spread = 0.3 if "conv1d" in tensor.name else 0.02
    return random.normal(centre, spread, tensor.shape).astype(np.float32)


def _random_blocks(kind: Type) -> np.ndarray:
    from tools.random_weights import BY_NAME, random_rows  # which imports torch

    entry = BY_NAME[kind.name]
    return random_rows(entry, _POOL_BLOCKS, entry.block_size, size=0.02).numpy()


def _write_blocks(file: BinaryIO, pool: np.ndarray, nbytes: int, random: np.random.Generator) -> None:
    """Go round the pool from a random start. Nothing is computed, so this runs at the disk's speed."""
    start, missing = int(random.integers(len(pool))), nbytes // pool.shape[1]
    while missing:
        run = pool[start : start + missing]
        file.write(run.data)
        start, missing = 0, missing - len(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"one of {', '.join(MODELS)}, with an optional mix: {', '.join(MIXES)}")
    parser.add_argument("file", nargs="?", type=Path, help="by default, into the cache; the path is printed")
    arguments = parser.parse_args()
    if arguments.file:
        write(shape_of(arguments.model), arguments.file)
    print(arguments.file or synthetic_file(arguments.model))


if __name__ == "__main__":
    main()
