"""The `gguf-suite` command. It starts no engine, and imports neither torch nor vLLM."""

import argparse
import json
import logging
import math
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from gguf_core.errors import GGUFError
from gguf_core.extensions import Request, choose_additions
from gguf_core.inspection import as_text, inspect
from gguf_core.projector import choose_projector
from gguf_core.references import HubOptions, find_model, is_gguf_reference
from gguf_core.snapshot import audit, build_snapshot


def main(arguments: Sequence[str] | None = None) -> int:
    """The result goes to stdout, and all else to stderr."""
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("vllm.gguf_core").setLevel(logging.INFO)
    _register_extensions()
    try:
        print(options.run(options, HubOptions(options.revision, options.hf_token, options.download_dir)))
    except GGUFError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _inspect(options: argparse.Namespace, hub: HubOptions) -> str:
    source, arguments = find_model(options.reference, hub), [options.reference]
    for flag, value in (("--revision", hub.revision), ("--download-dir", hub.cache_dir)):
        arguments += [flag, value] if value else []
    if not is_gguf_reference(options.reference, hub):  # it lies beside a checkpoint, which vLLM would take
        arguments += ["--load-format", "gguf"]
    report = inspect(source, arguments, options.gpu_memory)
    return json.dumps(report, indent=2) if options.json else as_text(report)


def _prepare(options: argparse.Namespace, hub: HubOptions) -> str:
    source = find_model(options.reference, hub)
    if not source.is_local:
        audit(source.model)
    projector = choose_projector(source)
    model = source.download(projector, sidecar=True)
    additions = choose_additions(model, Request(projector=projector.download() if projector else None))
    return str(build_snapshot(model, cache_root(), additions=additions))


def _register_extensions() -> None:
    """As vLLM would, but only our own, since other plugins import it."""
    allowed = os.environ.get("VLLM_PLUGINS")
    for entry in metadata.distribution("vllm-gguf-suite").entry_points.select(group="vllm.general_plugins"):
        if entry.name != __package__ and (allowed is None or entry.name in allowed.split(",")):
            entry.load()()


def cache_root() -> Path:
    """vLLM's `VLLM_CACHE_ROOT`, without the seconds that it takes to import vLLM."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm")
    return Path(os.environ.get("VLLM_CACHE_ROOT", default)).expanduser()


def _gigabytes(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 24")


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    forms = "a GGUF file, a folder, FOLDER:QUANT, org/repo, org/repo:QUANT or org/repo/path.gguf"
    shared.add_argument("reference", metavar="REF", help=forms)
    shared.add_argument("--revision", help="a branch, tag or commit of the Hub repository")
    shared.add_argument("--hf-token", help="by default, HF_TOKEN or the saved login")
    shared.add_argument("--download-dir", help="by default, the Hub's cache")

    parser = argparse.ArgumentParser(prog="gguf-suite", description="Look at a GGUF model, or get it ready for vLLM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "show what would be served, or why it would be refused; no weights are downloaded"
    inspecting = commands.add_parser("inspect", parents=[shared], help=about, description=about)
    inspecting.add_argument("--json", action="store_true", help="print one JSON object")
    about = "estimate the context that fits on a card of this many GiB"
    inspecting.add_argument("--gpu-memory", metavar="GB", type=_gigabytes, help=about)
    inspecting.set_defaults(run=_inspect)
    about = "download all that serving may need, build the snapshot and print its folder"
    commands.add_parser("prepare", parents=[shared], help=about, description=about).set_defaults(run=_prepare)
    return parser


if __name__ == "__main__":
    sys.exit(main())
