"""Match a file's tensors with its family's table, and refuse whatever does not fit."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gguf_core.errors import refusal
from gguf_core.families import config_of, find_family
from gguf_core.files import read_floats
from gguf_core.header import Header, TensorInfo
from gguf_core.hyperparameters import CONVERT_AGAIN
from gguf_core.table import Config, Entry, Fused, Tensor, Unused


@dataclass(frozen=True)
class Weight:
    """One tensor of the checkpoint, and where the file has it."""

    entry: Tensor
    source: TensorInfo
    source_shape: tuple[int, ...]
    """The entry's shape, with more rows if `source` is fused."""
    first_row: int = 0
    scales: tuple[float, ...] | None = None
    """NVFP4's factor for the tensor, or one for each expert."""
    companions: tuple[TensorInfo, ...] = ()
    experts: tuple[TensorInfo, ...] = ()
    """In files with a tensor for each expert, those. `source` then describes their stack."""
    parts: tuple["Weight", ...] = ()
    """In the first part of a saved tensor, all of its parts."""

    @property
    def row_axis(self) -> int:
        return _row_axis(self.entry)

    @property
    def row_count(self) -> int:
        return self.entry.shape[self.row_axis]

    @property
    def is_packable(self) -> bool:
        return not self.entry.dense and self.entry.values is None

    def source_rows(self, rows: range | None = None) -> Sequence[int]:
        """The rows of `source` that hold these rows of the checkpoint, or all of them."""
        rows = range(self.row_count) if rows is None else rows
        if self.entry.rows is None:
            return range(self.first_row + rows.start, self.first_row + rows.stop)
        order = self.entry.rows(self.row_count)
        return [self.first_row + order[row] for row in rows]


@dataclass(frozen=True)
class Plan:
    """A model as its checkpoint had it: the config, and the weights by checkpoint name."""

    config: Config
    weights: Mapping[str, Weight]
    draft_weights: Mapping[str, Weight] = field(default_factory=dict)
    """Those of a drafter that an extension adds. vLLM builds it as a second model, from the same config."""

    @property
    def experts(self) -> list[Weight]:
        """The matrices and biases of the routed experts."""
        return [weight for name, weight in self.weights.items() if ".experts." in name]

    @property
    def has_packed_experts(self) -> bool:
        return stays_packed(self.experts)


def stays_packed(weights: Sequence[Weight]) -> bool:
    """Whether a layer of these weights runs on our kernels. Any other is vLLM's own."""
    is_quantized = any(not weight.source.type.is_float for weight in weights)
    return is_quantized and all(weight.is_packable for weight in weights)


def plan_model(header: Header) -> Plan:
    config = config_of(header)
    return Plan(config, plan_weights(header, find_family(header).table(config)))


def plan_weights(header: Header, table: Iterable[Entry]) -> dict[str, Weight]:
    """Find each entry's tensor. Every tensor of the file must be used, or listed as unused."""
    entries = list(table)
    tensors = [e for e in entries if isinstance(e, Tensor) and (not e.replaces or e.gguf in header.tensors)]
    used = {name for entry in tensors for name in entry.replaces}
    wanted = {entry.gguf: entry for entry in tensors if entry.gguf not in used}
    fused_into = {
        part: entry
        for entry in entries
        if isinstance(entry, Fused) and entry.gguf in header.tensors
        for part in entry.parts
    }

    def take(name: str, shape: tuple[int, ...]) -> TensorInfo:
        used.add(name)
        return _require_tensor(header, name, shape)

    weights = {}
    for entry in wanted.values():
        name, shape, first_row = entry.gguf, entry.shape, 0
        if fused := fused_into.get(name):
            axis = _row_axis(entry)
            rows = [wanted[part].shape[axis] for part in fused.parts]
            first_row = sum(rows[: fused.parts.index(name)])
            name, shape = fused.gguf, (*shape[:axis], sum(rows), *shape[axis + 1 :])
        experts = tuple(take(expert, shape[1:]) for expert in _unstacked(header, name, shape))
        source, scales = _stack(name, experts) if experts else take(name, shape), None
        if source.type.name == "NVFP4":
            stem = name.removesuffix(".weight")
            used.add(f"{stem}.input_scale")  # serves quantized activations, which ours are not
            if f"{stem}.scale" in header.tensors and f"{stem}.scale" not in wanted:
                scales = tuple(read_floats(take(f"{stem}.scale", (math.prod(shape[:-2]),))))
        companions = tuple(take(companion, entry.shape) for companion in entry.companions)
        weights[entry.checkpoint] = Weight(entry, source, shape, first_row, scales, companions, experts)

    unused = [entry for entry in entries if isinstance(entry, Unused)]
    unknown = [
        tensor
        for tensor in header.tensors.values()
        if tensor.name not in used and not any(entry.covers(tensor.name) for entry in unused)
    ]
    if unknown:
        more = f" (and {len(unknown) - 1} more)" if len(unknown) > 1 else ""
        cause = f"the tensor {unknown[0].name!r}{more} is unknown for this architecture"
        remedy = "Skipping it could change the output: use a file without it, or a newer release"
        raise refusal(unknown[0].path, cause, remedy)
    return _with_parts(weights)


def _unstacked(header: Header, name: str, shape: tuple[int, ...]) -> Iterator[str]:
    """Until April 2024, each expert had a tensor of its own: `ffn_up.3.weight` for `ffn_up_exps.weight`."""
    stem, is_stack, kind = name.partition("_exps.")
    if is_stack and name not in header.tensors and f"{stem}.0.{kind}" in header.tensors:
        yield from (f"{stem}.{expert}.{kind}" for expert in range(shape[0]))


def _stack(name: str, experts: Sequence[TensorInfo]) -> TensorInfo:
    if odd := next((tensor for tensor in experts if tensor.type != experts[0].type), None):
        raise refusal(odd.path, f"the tensors {experts[0].name!r} and {odd.name!r} differ in type", CONVERT_AGAIN)
    return replace(experts[0], name=name, shape=(len(experts), *experts[0].shape))


def _with_parts(weights: dict[str, Weight]) -> dict[str, Weight]:
    saved: dict[str, list[Weight]] = {}
    for weight in weights.values():
        if weight.entry.saved:
            saved.setdefault(weight.entry.saved.checkpoint, []).append(weight)
    return weights | {parts[0].entry.checkpoint: replace(parts[0], parts=tuple(parts)) for parts in saved.values()}


def _row_axis(entry: Tensor) -> int:
    last = len(entry.shape) - 1
    return last if entry.gguf.endswith(".bias") else max(last - 1, 0)


def _require_tensor(header: Header, name: str, shape: tuple[int, ...]) -> TensorInfo:
    if name not in header.tensors:
        raise refusal(header.path, f"the tensor {name!r} is missing", CONVERT_AGAIN)
    tensor = header.tensors[name]
    if (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != shape:
        cause = f"the tensor {name!r} has the shape {tensor.shape}, but the metadata gives {shape}"
        raise refusal(tensor.path, cause, CONVERT_AGAIN)
    return tensor
