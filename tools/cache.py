"""One cache for everything that is fetched or built. It lies outside the checkout, and processes share it."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

ROOT = Path(os.environ.get("GGUF_SUITE_CACHE") or Path.home() / ".cache" / "vllm-gguf-suite").resolve()


def cached(path: str | Path, make: Callable[[Path], object]) -> Path:
    """The file or folder at `path` below the cache's root. If it is absent, `make(draft)` writes it, once."""
    target = ROOT / path
    if target.exists():
        return target
    scratch = target.with_name(f".{target.name}.draft")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if not target.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            make(scratch / target.name)
            (scratch / target.name).rename(target)
            shutil.rmtree(scratch)
    return target


def run(*command: object, cwd: Path | None = None) -> None:
    """Run a talkative tool, and show its output only if it fails."""
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(words)}` failed:\n{result.stdout.decode(errors='replace')[-6000:]}")
