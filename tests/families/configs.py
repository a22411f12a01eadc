"""The config of a tiny model's tensors under other metadata."""

import dataclasses

from gguf_core.families import config_of
from gguf_core.files import open_model
from tests.support import model_file


def config_with(name, keys, keep=None, without=()):
    """`keys` are without the architecture's prefix, and None takes one out. With `keep`, only those others stay.

    `without` are tensors to leave out.
    """
    tiny = open_model(model_file(name))
    prefix = f"{tiny.architecture}."
    metadata = {
        key: value
        for key, value in tiny.metadata.items()
        if keep is None or not key.startswith(prefix) or key.removeprefix(prefix) in keep
    }
    metadata |= {prefix + key: value for key, value in keys.items()}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    tensors = {key: tensor for key, tensor in tiny.tensors.items() if key not in without}
    return config_of(dataclasses.replace(tiny, metadata=metadata, tensors=tensors))
