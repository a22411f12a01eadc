"""The entry point that vLLM calls in each of its processes, whatever the model."""

from gguf_core import extensions


def register() -> None:
    extensions.register("vision", "gguf_vision.extension:Vision")
