"""What would be served for a reference, as data and as text."""

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gguf_core.families import find_family
from gguf_core.files import ModelFiles
from gguf_core.memory import GIB, dense_bytes, fitting_context
from gguf_core.plan import plan_model
from gguf_core.projector import choose_projector
from gguf_core.references import Source
from gguf_core.references.roles import mtp_file
from gguf_core.tokenizer import chat_templates, check_tokenizer, stop_token_ids

Report = dict[str, Any]


def inspect(source: Source, arguments: list[str], gpu_gib: float | None = None) -> Report:
    """Raises `GGUFError` where the server would. `arguments` are those that give `vllm serve` this source."""
    model = source.model
    plan, family = plan_model(model), find_family(model)
    check_tokenizer(model)
    bytes_by_type: Counter[str] = Counter()
    for tensor in model.tensors.values():
        bytes_by_type[tensor.type.name] += tensor.nbytes
    tokens, templates = model.metadata["tokenizer.ggml.tokens"], chat_templates(model)
    flags = family.parser_flags("".join(templates.values())).split()
    projector, sidecars = choose_projector(source), source.sidecars()
    report = {
        "files": [str(part) for part in model.parts],
        "architecture": family.architecture,
        "context_length": plan.config["max_position_embeddings"],
        "bytes_by_type": dict(bytes_by_type.most_common()),
        "mtp": mtp_file(model) or _only(sidecars),
        "mmproj": str(projector.model.path) if projector else None,
        "undecided": [str(file.path) for file in sidecars if len(sidecars) > 1],
        "stop_tokens": [{"id": index, "text": tokens[index]} for index in stop_token_ids(model)],
        "chat_template": bool(templates),
        "command": shlex.join(["vllm", "serve", *arguments, *flags]),
    }
    if gpu_gib is not None:
        tower_bytes = dense_bytes(projector.model) if projector else 0
        report["context_that_fits"] = fitting_context(plan, family.state_bytes(plan.config), gpu_gib * GIB, tower_bytes)
    return report


def as_text(report: Report) -> str:
    rows = ((title if index == 0 else "", line) for title, lines in _rows(report) for index, line in enumerate(lines))
    return "\n".join(f"{title:<15}{line}" for title, line in rows)


def _rows(report: Report) -> Iterator[tuple[str, list[str]]]:
    sizes = report["bytes_by_type"]
    yield "Files", report["files"]
    yield "Architecture", [report["architecture"]]
    yield "Context", [f"{report['context_length']:,} tokens"]
    if (fitting := report.get("context_that_fits")) is not None:
        yield "", [f"about {fitting:,} fit on this card" if fitting else "the model does not fit on this card"]
    yield "Weights", [f"{name:<8}{_size(size)}" for name, size in (*sizes.items(), ("total", sum(sizes.values())))]
    yield "MTP layer", [report["mtp"] or "none"]
    yield "Projector", [report["mmproj"] or "none"]
    yield "Undecided", report["undecided"]
    yield "Stop tokens", [", ".join(f"{stop['text']!r} ({stop['id']})" for stop in report["stop_tokens"]) or "none"]
    yield "Chat template", ["in the file" if report["chat_template"] else "none: give one with --chat-template"]
    yield "Command", [report["command"]]


def _only(files: list[ModelFiles]) -> str | None:
    return str(files[0].path) if len(files) == 1 else None


def _size(size: int) -> str:
    return f"{size / GIB:7.2f} GiB" if size >= GIB else f"{size / (1 << 20):7.2f} MiB"
