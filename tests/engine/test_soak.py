"""The soak test and the table of shares run, on tiny models, and the soak test can fail."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks import shares, synthetic
from benchmarks.soak import events
from tests.engine.running import ENVIRONMENT, ON_GPU, serve_command
from tests.support import Contents, Tensor, model_file
from tests.support.seeing import SEERS


@pytest.fixture
def soak(tmp_path):
    def soak(model, *options):
        flags = serve_command(model, max_model_len=4096)[4:]
        sizes = ["--seconds", "60", "--clients", "6", "--longest-prompt", "1500", "--log", tmp_path / "server.log"]
        command = [sys.executable, "-m", "benchmarks.soak", model, *sizes, *options, "--", *flags]
        place = {"cwd": Path(__file__).parents[2], "env": os.environ | ENVIRONMENT}
        result = subprocess.run(command, **place, stdout=subprocess.PIPE, text=True, timeout=900)
        print(result.stdout)
        return result

    return soak


@pytest.mark.slow
def test_a_model_with_mtp_and_a_tower_passes(soak, tmp_path):
    """The host's memory is the benchmark's own target: so short a run is still filling its caches."""
    rows = soak(SEERS["qwen35"].place(tmp_path, "Q4_K_M"), "--images").stdout.splitlines()
    assert "| Errors | 0 |  |" in rows
    assert not [row for row in rows if "FAILS" in row and "Host memory" not in row]


@pytest.mark.slow
def test_a_model_that_gives_nan_fails(soak, tmp_path):
    contents = Contents.read(model_file("qwen3", "Q4_K_M"))
    contents.tensors["output_norm.weight"] = Tensor.of(np.full(256, np.nan))
    result = soak(contents.write(tmp_path / "nan.gguf"), "--drafts", "0", "--seconds", "10")
    assert result.returncode
    assert any("NaN logits" in row and "FAILS" in row for row in result.stdout.splitlines())


def test_a_line_break_of_unicode_does_not_end_an_event():
    async def pieces():
        for byte in 'data: "a\x85b\u2028c"\n\ndata: [DONE]\n\n'.encode():
            yield bytes([byte])

    async def read():
        return [event async for event in events(httpx.Response(200, content=pieces()))]

    assert asyncio.run(read()) == ['"a\x85b\u2028c"', "[DONE]"]


@pytest.mark.skipif(ON_GPU, reason="needs no GPU")
def test_ranks_that_repeat_a_head_hold_more_than_their_share(configure):
    shape = replace(synthetic.MODELS["qwen3-8b"], layers=1, feed_forward=2048, kv_heads=2, vocabulary=1024)
    (_, two), (_, eight) = shares.measure(shape, [2, 8])
    assert 1 <= two < 1.04
    assert eight == pytest.approx(two + 0.1, abs=0.02)  # keys and values are a thirtieth of the file, and held 4 times
