"""A GGUF file held in memory, for making damaged and rearranged copies of the converter's files."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from gguf_core.ggml_types import TYPES
from gguf_core.header import read_header
from tools.llama_cpp import libggml_base

_MISSING_FROM_GGUF_PACKAGE = ("Q1_0", "Q2_0")


def ggml_dequantize(raw, type_name):
    """The flat float32 values of the bytes `raw`, by llama.cpp's C code."""
    kind = next(kind for kind in TYPES.values() if kind.name == type_name)
    raw = np.ascontiguousarray(raw)
    values = np.empty(raw.size // kind.block_bytes * kind.block_values, np.float32)
    library = ctypes.CDLL(str(libggml_base()))
    function = getattr(library, f"dequantize_row_{type_name.lower().replace('_k', '_K')}")
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64), None
    function(raw.ctypes.data, values.ctypes.data, values.size)
    return values


@dataclass
class Tensor:
    """`type` is the ggml id, `shape` is in PyTorch's order, and `data` is uint8 [..., bytes of a row]."""

    type: int
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def of(cls, values, type=0):
        """`values` in a float type, or in a block type that the `gguf` package can write."""
        values = np.ascontiguousarray(values, np.float32)
        return cls(int(type), values.shape, gguf.quantize(values, gguf.GGMLQuantizationType(type)).view(np.uint8))

    @classmethod
    def stack_rows(cls, *parts):
        (kind,) = {part.type for part in parts}
        data = np.concatenate([part.data for part in parts], axis=-2)
        return cls(kind, (*data.shape[:-1], parts[0].shape[-1]), data)

    def values(self):
        if (name := TYPES[self.type].name) in _MISSING_FROM_GGUF_PACKAGE:
            return ggml_dequantize(self.data, name).reshape(self.shape)
        return gguf.dequantize(np.ascontiguousarray(self.data), gguf.GGMLQuantizationType(self.type))


@dataclass
class Contents:
    """Edit the two dictionaries, then `write`. Nothing is checked, and tensors are written in their order."""

    metadata: dict
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path):
        header, tensors = read_header(path), {}
        for name, info in header.tensors.items():
            data = np.fromfile(path, np.uint8, info.nbytes, offset=info.offset)
            tensors[name] = Tensor(info.type.id, info.shape, data.reshape(*info.shape[:-1], -1))
        return cls(dict(header.metadata), tensors)

    def write(self, path):
        writer = gguf.GGUFWriter(path, arch="")
        writer.kv_data[0].clear()
        writer.data_alignment = self.metadata.get("general.alignment", writer.data_alignment)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, _value_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor_info(name, tensor.shape, np.float32, tensor.data.nbytes, raw_dtype=tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in self.tensors.values():
            writer.write_tensor_data(np.ascontiguousarray(tensor.data))
        writer.close()
        return Path(path)


def _value_type(value):
    if type(value) is int and value >= 0:
        return gguf.GGUFValueType.UINT32 if value < 2**32 else gguf.GGUFValueType.UINT64
    return gguf.GGUFValueType.get_type(value)
