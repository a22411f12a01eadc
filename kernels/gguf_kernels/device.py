"""What the kernels need to know of a device, and the little that they keep on it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch
import triton

from gguf_kernels.formats import Format

MAX_PROGRAMS = 2048
"""The most programs that may share out one matmul's tiles."""
CONCURRENT_LAUNCHES = 4
"""How many slabs of one layer may run at the same time."""
STREAMS = 128
"""Torch hands out 32 streams for each priority, and then reuses them."""
FLOPS_PER_CLOCK: dict[int | None, int] = {80: 2048, 90: 4096}
"""Of one multiprocessor, with float32 sums. Consumer cards do 512."""


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int
    """Shared memory that one program may have."""
    flops_per_byte: float
    """The tensor cores' 16-bit rate over the memory's."""
    capability: int | None
    """90 for sm_90. None stands for ROCm and the interpreter, which get the portable primitives."""

    @property
    def ptx(self) -> bool:
        return self.capability is not None and self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Programmatic dependent launch, and bulk prefetch to go with it."""
        return self.capability is not None and self.capability >= 90

    @property
    def early_start(self) -> dict[str, bool]:
        """The launch option for it, which other back ends reject."""
        return {"launch_pdl": True} if self.overlaps_launches else {}

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" or triton.knobs.runtime.interpret


@cache
def card_of(device: torch.device) -> Card:
    return _describe(device)


def _describe(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(multiprocessors=3, shared_bytes=1 << 16, flops_per_byte=100, capability=None)
    found = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, minor = torch.cuda.get_device_capability(device)
    capability, multiprocessors = None if torch.version.hip else major * 10 + minor, found["multiprocessor_count"]
    flops = multiprocessors * found["sm_clock_rate"] * FLOPS_PER_CLOCK.get(capability, 512)
    bandwidth = (
        found["mem_clock_rate"] * 2 * found["mem_bus_width"] / 8 or flops / 100
    )  # unified memory may report none
    return Card(multiprocessors, found["max_shared_mem"], flops / bandwidth, capability)


def _lasting_copy(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy outside the caller's memory pool, which vLLM may discard when it sleeps. A pool serves only one thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(values.to, device).result()


@cache
def codebook(entry: Format, device: torch.device) -> torch.Tensor | None:
    return _lasting_copy(torch.from_numpy(entry.table()), device) if entry.table else None


@cache
def _counter_pool(device: torch.device) -> tuple[torch.Tensor, dict[int, tuple[torch.Tensor, ...]]]:
    zeros = torch.zeros(STREAMS, CONCURRENT_LAUNCHES, MAX_PROGRAMS, dtype=torch.int32, device="cpu")
    return _lasting_copy(zeros, device), {}


def arrival_counters(device: torch.device) -> tuple[torch.Tensor, ...]:
    """The current stream's counters, a set for each concurrent launch. Every kernel leaves them at zero.

    All streams' are made at once, because a graph's stream first shows itself while it is being captured.
    """
    pool, taken = _counter_pool(device)
    stream = triton.runtime.driver.active.get_current_stream(device.index) if device.type == "cuda" else 0
    if stream not in taken:
        taken[stream] = pool[len(taken) % STREAMS].unbind()
    return taken[stream]
