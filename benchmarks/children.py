"""An engine in a process of its own, which its parent talks to through a pipe."""

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


def _run(work: Callable[..., None], arguments: tuple[Any, ...], parent: Connection) -> None:
    os.dup2(2, 1)  # vLLM's log stays out of the table
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine is timed, and its load recorded, in this process
    with parent:  # closing it tells the parent of a failure, even if this process then hangs
        try:
            work(*arguments, parent)
        except Exception:
            traceback.print_exc()  # now, since the parent stops this process once it is told


class Child(contextlib.AbstractContextManager["Child"]):
    """Runs `work(*arguments, pipe)` until it is stopped."""

    def __init__(self, work: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_end = context.Pipe()
        self._process = context.Process(target=_run, args=(work, arguments, child_end))
        self._process.start()
        child_end.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def __exit__(self, *_: object) -> None:
        self.stop()
