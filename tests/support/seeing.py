"""Tiny models with a vision tower, and pictures to show them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from tests.support.models import checkpoint, model_file


class Seer(NamedTuple):
    builder: str
    settings: dict

    def checkpoint(self):
        return checkpoint(self.builder, **self.settings)

    def text(self, kind="F32"):
        return model_file(self.builder, kind, **self.settings)

    def projector(self, kind="F32"):
        if kind == "Q8_0":  # the converter's own: llama-quantize takes no projector
            return model_file(self.builder, "F32", "--mmproj", "--outtype=q8_0", **self.settings)
        return model_file(self.builder, kind, "--mmproj", **self.settings)

    def place(self, folder, kind="F32"):
        """The model's path in a folder that also has its projector."""
        (folder / "mmproj.gguf").symlink_to(self.projector())
        (folder / "model.gguf").symlink_to(self.text(kind))
        return folder / "model.gguf"


SEERS = {
    "qwen2vl": Seer("_qwen_vl", {"network": "Qwen2VL"}),
    "qwen25vl": Seer("_qwen_vl", {"network": "Qwen2_5_VL"}),
    "qwen3vl": Seer("_qwen_vl", {"network": "Qwen3VL"}),
    "qwen3vlmoe": Seer("_qwen_vl", {"network": "Qwen3VLMoe"}),
    "qwen35": Seer("_qwen_vl", {"network": "Qwen3_5"}),
    "qwen35moe": Seer("_qwen_vl", {"network": "Qwen3_5Moe"}),
    "gemma3": Seer("_gemma3_vl", {}),
    "gemma4": Seer("_gemma4_vl", {}),
    "gemma4large": Seer("_gemma4_vl", {"large": True}),
    "smolvlm": Seer("_smolvlm", {}),
    "llama4": Seer("_llama4_vl", {}),
}
TEXT_HALVES = ("qwen2vl", "qwen3vl", "qwen3vlmoe")
"""The architectures that only models with a tower have."""


def picture(width, height, seed=0, mode="RGB"):
    """Seeded patches of colour around a seeded tint, so that no two pictures look alike, even to a random tower."""
    random, channels = np.random.default_rng(seed), len(mode)
    values = random.uniform(0, 255, channels) + random.normal(0, 70, (5, 7, channels))
    coarse = Image.frombytes(mode, (7, 5), values.clip(0, 255).astype(np.uint8).tobytes())
    return coarse.resize((width, height), Image.Resampling.NEAREST)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def question(text, *files):
    """A chat in OpenAI's form, with the bytes of image files."""
    urls = (f"data:image/*;base64,{base64.b64encode(file).decode()}" for file in files)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def drawing(colour, shape, size=(512, 512)):
    image, (x, y) = Image.new("RGB", size, "white"), (size[0] // 2, size[1] // 2)
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.circle((x, y), 150, colour)
    else:
        pen.regular_polygon((x, y, 190), {"triangle": 3, "square": 4}[shape], fill=colour)
    return encoded(image)
