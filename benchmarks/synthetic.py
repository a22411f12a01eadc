"""Write a GGUF with a real model's shapes, the types of Q4_K_M and random weights. It is good for timing only.

python -m benchmarks.synthetic qwen35-27b [FILE]
"""

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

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

    @property
    def is_hybrid(self) -> bool:
        """Three of four layers are gated delta nets, and one MTP block follows the last layer."""
        return self.delta_value_heads > 0


MODELS = {
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936),
    "qwen35-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 16, 48),
    "qwen35-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 16, 32, experts=256),
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


_DELTA_HEAD_SIZE, _CONVOLUTION_WIDTH, _ATTENTION_INTERVAL, _EXPERTS_USED = 128, 4, 4, 8
# Where each block has its fp16 scales, and values that give random codes a mean of 0 and a deviation of 0.02.
_BLOCK_SCALES = {Type.Q4_K: (0, [8e-5, 6e-4]), Type.Q6_K: (208, [1.5e-5])}
_POOL_BLOCKS = 262_139  # a prime, so that a tensor's rows differ although its blocks repeat
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_MARKERS = ("vision_start", "vision_end", "image_pad", "video_pad", "im_start", "im_end")


def synthetic_file(name: str) -> Path:
    """One of `MODELS`, written into the cache unless it is there."""
    return cached(f"synthetic/{name}.gguf", lambda path: write(MODELS[name], path))


def write(model: Shape, path: Path, tokenizer: dict[str, Any] | None = None, hollow: bool = False) -> None:
    """`tokenizer` is metadata to use in place of the made-up vocabulary. A `hollow` file is zeros that take no disk."""
    tensors = list(list_tensors(model))
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in _hyperparameters(model).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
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
    pools = {kind: _random_blocks(kind, random) for kind in _BLOCK_SCALES}
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            if tensor.type == Type.F32:
                file.write(_random_floats(tensor, random).data)
            else:
                _write_blocks(file, pools[tensor.type], tensor.nbytes, random)


def list_tensors(model: Shape) -> Iterator[Tensor]:
    yield Tensor("token_embd.weight", (model.vocabulary, model.hidden), Type.Q4_K)
    for index in range(model.layers + model.is_hybrid):
        for tensor in _block(model, index):
            yield tensor._replace(name=f"blk.{index}.{tensor.name}")
    yield Tensor("output_norm.weight", (model.hidden,))
    yield Tensor("output.weight", (model.vocabulary, model.hidden), Type.Q6_K)


def _block(model: Shape, index: int) -> Iterator[Tensor]:
    # llama-quantize spends more bits on some tensors of the first and last eighth, and of every third layer between.
    eighth, is_mtp = model.layers // 8, index == model.layers
    finer = Type.Q4_K if eighth <= index < 7 * eighth and (index - eighth) % 3 != 2 else Type.Q6_K
    is_delta_net = model.is_hybrid and not is_mtp and (index + 1) % _ATTENTION_INTERVAL
    yield Tensor("attn_norm.weight", (model.hidden,))
    yield from _delta_net(model, finer) if is_delta_net else _attention(model, finer)
    yield Tensor("post_attention_norm.weight" if model.is_hybrid else "ffn_norm.weight", (model.hidden,))
    if model.experts:
        yield Tensor("ffn_gate_inp.weight", (model.experts, model.hidden))
        yield from _feed_forward(model, finer, "_exps", model.experts)
        yield Tensor("ffn_gate_inp_shexp.weight", (model.hidden,))
    yield from _feed_forward(model, finer, "_shexp" if model.experts else "")
    if is_mtp:
        yield Tensor("nextn.eh_proj.weight", (model.hidden, 2 * model.hidden), Type.Q4_K)
        yield from (Tensor(f"nextn.{name}norm.weight", (model.hidden,)) for name in ("e", "h", "shared_head_"))


def _attention(model: Shape, finer: Type) -> Iterator[Tensor]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    gates = queries if model.is_hybrid else 0
    yield Tensor("attn_q.weight", (queries + gates, model.hidden), Type.Q4_K)
    yield Tensor("attn_k.weight", (keys, model.hidden), Type.Q4_K)
    yield Tensor("attn_v.weight", (keys, model.hidden), finer)
    yield Tensor("attn_output.weight", (model.hidden, queries), Type.Q4_K)
    yield from (Tensor(f"attn_{part}_norm.weight", (model.head_size,)) for part in "qk")


def _delta_net(model: Shape, finer: Type) -> Iterator[Tensor]:
    heads = model.delta_value_heads
    values = heads * _DELTA_HEAD_SIZE
    channels = 2 * model.delta_key_heads * _DELTA_HEAD_SIZE + values
    yield Tensor("attn_qkv.weight", (channels, model.hidden), finer)
    yield Tensor("attn_gate.weight", (values, model.hidden), Type.Q4_K)
    yield from (Tensor(f"ssm_{part}.weight", (heads, model.hidden), Type.Q4_K) for part in ("alpha", "beta"))
    yield from (Tensor(name, (heads,)) for name in ("ssm_a", "ssm_dt.bias"))
    yield Tensor("ssm_conv1d.weight", (channels, _CONVOLUTION_WIDTH))
    yield Tensor("ssm_norm.weight", (_DELTA_HEAD_SIZE,))
    yield Tensor("ssm_out.weight", (model.hidden, values), Type.Q4_K)


def _feed_forward(model: Shape, finer: Type, suffix: str, *stack: int) -> Iterator[Tensor]:
    for part in ("gate", "up"):
        yield Tensor(f"ffn_{part}{suffix}.weight", (*stack, model.feed_forward, model.hidden), Type.Q4_K)
    yield Tensor(f"ffn_down{suffix}.weight", (*stack, model.hidden, model.feed_forward), finer)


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


def _random_blocks(kind: Type, random: np.random.Generator) -> np.ndarray:
    blocks = random.integers(256, size=(_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    start, scales = _BLOCK_SCALES[kind]
    blocks[:, start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return blocks


def _write_blocks(file: BinaryIO, pool: np.ndarray, nbytes: int, random: np.random.Generator) -> None:
    """Go round the pool from a random start. Nothing is computed, so this runs at the disk's speed."""
    start, missing = int(random.integers(len(pool))), nbytes // pool.shape[1]
    while missing:
        run = pool[start : start + missing]
        file.write(run.data)
        start, missing = 0, missing - len(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", nargs="?", type=Path, help="by default, into the cache; the path is printed")
    arguments = parser.parse_args()
    if arguments.file:
        write(MODELS[arguments.model], arguments.file)
    print(arguments.file or synthetic_file(arguments.model))


if __name__ == "__main__":
    main()
