"""A planned weight's bytes or values, as torch tensors on the CPU."""

import mmap
from collections.abc import Iterator, Sequence

import torch

import gguf_kernels
from gguf_core.header import TensorInfo
from gguf_core.plan import Weight

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def packed_rows(weight: Weight, rows: range) -> torch.Tensor:
    """The bytes of these checkpoint rows: [rows, bytes], or [experts, rows, bytes]."""
    raw = _source_bytes(weight).view(*weight.source_shape[:-1], -1)
    return _select(raw, weight.row_axis, weight.source_rows(rows))


def dense_values(weight: Weight) -> torch.Tensor:
    """The checkpoint's tensor. Floats that need no change are a view of the file."""
    entry = weight.entry
    values = _decode(weight.source, _source_bytes(weight)).view(weight.source_shape)
    values = _select(values, weight.row_axis, weight.source_rows())
    if weight.scales is not None:
        scales = torch.tensor(weight.scales, dtype=torch.float32, device="cpu")
        values = values * scales.view(*entry.shape[:-2], 1, 1)
    if entry.columns is not None:
        heads = values.unflatten(-1, (-1, entry.columns.groups, entry.columns.width))
        values = heads.transpose(-3, -2).flatten(-3)
    if entry.values is not None:
        companions = (_decode(tensor, _map_bytes(tensor)).view(entry.shape).float() for tensor in weight.companions)
        values = entry.values(values.float(), *companions)
    return values


def checkpoint_tensors(weight: Weight) -> Iterator[tuple[str, torch.Tensor]]:
    """The weight under its checkpoint name; stacked experts one by one, as checkpoints have them.

    A saved tensor comes whole with its first part.
    """
    if saved := weight.entry.saved:
        if parts := [dense_values(part) for part in weight.parts]:
            yield saved.checkpoint, saved.arrange(*parts) if saved.arrange else in_groups(parts, saved.groups, -2)
        return
    module, is_stacked, projection = weight.entry.checkpoint.partition(".experts.")
    values = dense_values(weight)
    if not is_stacked:
        yield weight.entry.checkpoint, values
        return
    for expert, matrix in enumerate(values):
        yield f"{module}.experts.{expert}.{projection}", matrix


def in_groups(parts: Sequence[torch.Tensor], groups: int, axis: int) -> torch.Tensor:
    """Join `parts` along a negative axis, such that each group has its share of every part."""
    return torch.cat([part.unflatten(axis, (groups, -1)) for part in parts], axis).flatten(axis - 1, axis)


def _source_bytes(weight: Weight) -> torch.Tensor:
    return torch.cat([_map_bytes(expert) for expert in weight.experts]) if weight.experts else _map_bytes(weight.source)


def _map_bytes(tensor: TensorInfo) -> torch.Tensor:
    """Map one tensor: only the pages that are touched get read, and they go with the result."""
    lead = tensor.offset % mmap.ALLOCATIONGRANULARITY
    with tensor.path.open("rb") as file:
        # torch wants a writable buffer. A private mapping is one, and never writes to the file.
        pages = mmap.mmap(file.fileno(), lead + tensor.nbytes, offset=tensor.offset - lead, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)


def _decode(tensor: TensorInfo, raw: torch.Tensor) -> torch.Tensor:
    if tensor.type.is_float:
        return raw.view(_FLOAT_DTYPES[tensor.type.name])
    rows = raw.view(-1, tensor.row_bytes)
    packed = gguf_kernels.pack(rows, tensor.type.id, (len(rows), tensor.shape[-1]))
    return gguf_kernels.dequantize(packed, torch.float32)


def _select(values: torch.Tensor, axis: int, rows: Sequence[int]) -> torch.Tensor:
    if isinstance(rows, range):
        return values.narrow(axis, rows.start, len(rows))
    return values.index_select(axis, torch.tensor(rows, device="cpu"))
