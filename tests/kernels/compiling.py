"""Compile a model's kernels for a card that is not here, and print what each needs as a line of JSON.

python -m tests.kernels.compiling CARD LAYER...    where a layer is dense, small, odd or experts, then :FORMAT
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import gguf_kernels
from gguf_kernels import Experts, Interleave, Layout, PackedWeight, Segment, device, unpacking, warming
from gguf_kernels.device import Card
from tools.random_weights import BY_NAME

CARDS = {
    "sm_80": Card(108, 166912, 156, 80),
    "sm_86": Card(82, 101376, 76, 86),
    "sm_89": Card(128, 101376, 165, 89),
    "sm_90": Card(132, 232448, 320, 90),
    "sm_120": Card(170, 101376, 117, 120),
    "gfx942": Card(304, 65536, 100, None),
}


@contextlib.contextmanager
def nothing_compiles():
    compiled = []
    with mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])):
        yield
    assert not compiled


def _weight(name, rows, columns, **options):
    layout = Layout((Segment(BY_NAME[name].type, rows),), (columns,), torch.bfloat16, **options)
    return PackedWeight(torch.empty(16, dtype=torch.uint8), layout)


def _warm_up(kind, name):
    if kind == "dense":
        weight = _weight(name, 20480, range(5120))
        gguf_kernels.warm_up(dense=[(weight, False)], embeddings=[weight])
    elif kind == "small":
        gate_up, down = _weight(name, 4096, range(2048)), _weight(name, 2048, range(2048))
        gguf_kernels.warm_up(feed_forwards=[(gate_up, down, "silu")])
    elif kind == "odd":
        gguf_kernels.warm_up(dense=[(_weight(name, 7000, range(32, 2912), interleave=Interleave(10, 96)), True)])
    else:
        layer = Experts(_weight(name, 1024, range(2048), experts=256), _weight(name, 2048, range(512), experts=256))
        gguf_kernels.warm_up(experts=[(layer, 8)])


def _registers_and_spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return None, int(re.search(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def main(card_name, *layers):
    card, run = CARDS[card_name], triton.JITFunction.run
    target = GPUTarget("cuda", card.capability, 32) if card.capability else GPUTarget("hip", card_name, 64)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        if not hasattr(kernel, "is_reported"):
            kernel.n_regs, kernel.n_spills = _registers_and_spilled_bytes(kernel)
            kernel._init_handles, kernel.is_reported = lambda: None, False
        if not (warmup or kernel.is_reported):  # only what would be launched
            kernel.is_reported = True
            variant = " ".join(repr(argument) for argument in arguments if hasattr(argument, "__dataclass_params__"))
            code = kernel.asm["ptx" if card.capability else "amdgcn"]
            facts = {"registers": kernel.n_regs, "spilled": kernel.n_spills, "shared": kernel.metadata.shared}
            facts["tensor_cores"] = bool(re.search(r"mma\.sync|wgmma\.|v_mfma", code))
            sys.stdout.write(json.dumps({"name": kernel.name, "variant": variant[-80:], **facts}) + "\n")
        return kernel

    triton.JITFunction.run = compile_only
    device._describe = lambda _: card
    warming.runs_triton = unpacking.runs_triton = lambda _: True
    for layer in layers:
        _warm_up(*layer.split(":"))


if __name__ == "__main__":
    main(*sys.argv[1:])
