"""Models whose MTP layer lies in a sidecar."""

import shutil

from gguf_core.extensions import Request
from gguf_core.files import open_model
from gguf_mtp.extension import MTP
from tests.support.contents import Contents
from tests.support.models import model_file
from tools import llama_cpp


def reciting_model(folder, kind="BF16", experts=False, sidecar=False):
    """Write the model of `tiny/_reciting.py` into `folder`, as llama.cpp converts and quantizes it."""
    overrides = {"experts": True} if experts else {}
    files = {"model.gguf": ["--no-mtp"], "mtp-model.gguf": ["--mtp"]} if sidecar else {"model.gguf": []}
    for name, flags in files.items():
        floats = model_file("_reciting", "BF16", *flags, **overrides)
        if kind == "BF16":
            shutil.copy(floats, folder / name)
        else:
            llama_cpp.quantize(floats, folder / name, kind)
    return folder / "model.gguf"


def split_off_mtp(path):
    """The contents of a trunk and of its sidecar, as --no-mtp and --mtp give them, without the converter's time."""
    trunk, sidecar = Contents.read(path), Contents.read(path)
    keys = trunk.metadata["general.architecture"]
    layers = trunk.metadata[f"{keys}.block_count"] - trunk.metadata.pop(f"{keys}.nextn_predict_layers")
    trunk.metadata[f"{keys}.block_count"] = layers
    if flags := trunk.metadata.get(f"{keys}.attention.recurrent_layers"):
        trunk.metadata[f"{keys}.attention.recurrent_layers"] = flags[:layers]
    for name in list(trunk.tensors):
        if name.startswith("blk."):
            del (trunk if name.startswith(f"blk.{layers}.") else sidecar).tensors[name]
    return trunk, sidecar


def choose(path, named=None, method="mtp"):
    """The path of the file that drafts for this model."""
    return MTP().choose(open_model(path), Request(True, method, named and open_model(named))).path
