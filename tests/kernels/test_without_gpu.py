"""The GPU's code where there is no GPU: compiled for each family of cards, and run in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gguf_kernels import FORMATS
from tests.kernels.compiling import CARDS
from tests.support import triton_folder

ROOT = Path(__file__).parents[2]
# Each card and version gets another layer, so that together they reach every family of formats and every loop.
QUICK = [
    ("sm_80", "3.6", "dense:Q5_0"),
    ("sm_80", "3.8", "experts:MXFP4"),
    ("sm_86", "3.6", "odd:Q6_K"),
    ("sm_86", "3.8", "dense:Q4_K"),
    ("sm_89", "3.6", "dense:IQ2_S"),
    ("sm_89", "3.8", "small:IQ4_XS"),
    ("sm_90", "3.6", "experts:Q4_K"),
    ("sm_90", "3.8", "dense:Q4_K"),
    ("sm_120", "3.6", "dense:Q8_0"),
    ("sm_120", "3.8", "dense:IQ3_S"),
    ("gfx942", "3.6", "dense:Q4_K"),
    ("gfx942", "3.8", "experts:Q4_0"),
]
SLOW = [(card, "3.8", f"dense:{entry}") for entry in FORMATS.values() for card in ("sm_86", "sm_90")]
SLOW += [("sm_90", "3.8", layer) for layer in ("odd:Q4_K", "odd:Q8_0", "experts:Q6_K", "experts:IQ3_S", "small:Q5_1")]


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize(
    ("card", "version", "layer"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW if case not in QUICK)],
)
def test_kernels_compile_without_spills_and_fit_the_card(card, version, layer):
    output = python("tests.kernels.compiling", card, layer, PYTHONPATH=str(triton_folder(version)))
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["tensor_cores"] for kernel in kernels if kernel["name"].startswith("gguf_mat")} == {True}
    assert not [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > CARDS[card].shared_bytes]


def test_the_packed_layout_is_right_in_the_interpreter():
    output = python("pytest", "tests/kernels", "-q", "-m", "interpreted and not gpu", TRITON_INTERPRET="1")
    assert " passed" in output and " skipped" not in output
