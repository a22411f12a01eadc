"""Random tensors in every block format, for the kernels' tests and benchmark."""

import functools
import math

import gguf
import numpy as np
import torch

from gguf_kernels.formats import FORMATS, Format

BY_NAME = {entry.name: entry for entry in FORMATS.values()}
QUANTIZED = [entry for entry in FORMATS.values() if not entry.is_float]
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Where a block has its fp16 scales, if not just one at its start, and their ratio, which centres the weights on zero.
SCALES: dict[str, dict[int, float]] = {
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "TQ1_0": {52: 1},
    "TQ2_0": {64: 1},
}


def exact(raw: torch.Tensor, entry: Format) -> torch.Tensor:
    """The float32 values of rows of bytes, by the `gguf` package where it has the type."""
    raw = raw.cpu()
    if entry.dequantize_blocks:
        values = entry.dequantize_blocks(raw.reshape(-1, entry.block_bytes))
    else:
        with np.errstate(all="ignore"):
            values = torch.tensor(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType(entry.type)))
    return values.reshape(*raw.shape[:-1], -1)


def _blocks(entry: Format, count: int, scale: float, generator: torch.Generator) -> torch.Tensor:
    """Random bytes, but for scales of either sign and about the size of `scale`."""
    device = generator.device
    blocks = torch.randint(256, (count, entry.block_bytes), dtype=torch.uint8, generator=generator, device=device)
    sizes = (torch.rand(count, 1, generator=generator, device=device) + 0.5) * scale
    signed = torch.where(blocks[:, :1] < 128, sizes, -sizes).half()
    if entry.name == "MXFP4":
        blocks[:, :1] = (sizes.log2() + 128).round()
    elif entry.name == "NVFP4":
        blocks[:, :4] %= 32
    elif entry.name == "IQ1_M":
        nibbles = signed.view(torch.int16) >> torch.arange(0, 16, 4, device=device) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for start, factor in SCALES.get(entry.name, {0: 1.0}).items():
            blocks[:, start : start + 2] = (signed * factor).view(torch.uint8)
    return blocks


@functools.cache
def _rms_at_unit_scale(entry: Format) -> float:
    return exact(_blocks(entry, 64, 1.0, torch.Generator().manual_seed(0)), entry).square().mean().sqrt().item()


def random_rows(entry: Format, *shape: int, seed: int = 0, device: str = "cpu", size: float = 0.05) -> torch.Tensor:
    """The bytes of a tensor of this shape, with weights of about `size`. Every code and table entry is as likely."""
    generator = torch.Generator(device).manual_seed(seed)
    if entry.is_float:
        values = torch.randn(shape, generator=generator, device=device) * size
        return values.to(FLOAT_TYPES[entry.name]).view(torch.uint8)
    blocks = _blocks(entry, math.prod(shape) // entry.block_size, size / _rms_at_unit_scale(entry), generator)
    return blocks.view(*shape[:-1], -1)
