"""The families of projectors. To add one, subclass `Tower` in a module here and list it."""

from gguf_vision.tower import Tower
from gguf_vision.towers.gemma3 import Gemma3
from gguf_vision.towers.gemma4 import Gemma4
from gguf_vision.towers.llama4 import Llama4
from gguf_vision.towers.qwen2vl import Qwen2VL
from gguf_vision.towers.qwen3vl import Qwen3VL
from gguf_vision.towers.qwen25vl import Qwen25VL
from gguf_vision.towers.smolvlm import SmolVLM

TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
    "idefics3": SmolVLM,
    "llama4": Llama4,
    "qwen2vl_merger": Qwen2VL,
    "qwen2.5vl_merger": Qwen25VL,
    "qwen3vl_merger": Qwen3VL,
}
