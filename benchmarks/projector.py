"""Write an mmproj with the shapes of Qwen3.5's tower, in F16 with random weights. It is good for timing only."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

_PATCH, _MERGED_PATCHES = 16, 4
_POOL_VALUES = 1_000_003  # a prime, so that a tensor's rows differ although its values repeat


@dataclass(frozen=True)
class TowerShape:
    """By default, the tower of the 9B and the larger models."""

    text_width: int
    blocks: int = 27
    width: int = 1152
    feed_forward: int = 4304
    heads: int = 16
    positions_a_side: int = 48


def write_projector(tower: TowerShape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    for key, count in {
        "projection_dim": tower.text_width,
        "image_size": tower.positions_a_side * _PATCH,
        "patch_size": _PATCH,
        "embedding_length": tower.width,
        "feed_forward_length": tower.feed_forward,
        "block_count": tower.blocks,
        "attention.head_count": tower.heads,
    }.items():
        writer.add_uint32(f"clip.vision.{key}", count)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)

    random = np.random.default_rng(0)
    tensors = dict(_tensors(tower))
    pool = np.resize(random.normal(0, 0.02, _POOL_VALUES).astype(np.float16), 2 * max(map(math.prod, tensors.values())))
    for name, shape in tensors.items():
        size = math.prod(shape)
        values = pool[random.integers(size) :][:size].reshape(shape)  # a view, so nothing is computed or held
        writer.add_tensor(name, values if len(shape) > 1 else values.astype(np.float32) + name.endswith(".weight"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(tower: TowerShape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, merged = tower.width, tower.width * _MERGED_PATCHES
    block = {
        "ln1": (width,),
        "attn_qkv": (3 * width, width),
        "attn_out": (width, width),
        "ln2": (width,),
        "ffn_up": (tower.feed_forward, width),
        "ffn_down": (width, tower.feed_forward),
    }
    modules = {
        "v.patch_embd": (width, 3, _PATCH, _PATCH),
        **{f"v.blk.{index}.{name}": shape for index in range(tower.blocks) for name, shape in block.items()},
        "v.post_ln": (width,),
        "mm.0": (merged, merged),
        "mm.2": (tower.text_width, merged),
    }
    for name, shape in modules.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]
    yield "v.patch_embd.weight.1", modules["v.patch_embd"]
    yield "v.position_embd.weight", (tower.positions_a_side**2, width)
