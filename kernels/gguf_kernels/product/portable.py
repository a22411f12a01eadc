"""The inner loop in plain Triton, for ROCm and the interpreter."""

import triton
import triton.language as tl

from gguf_kernels.formats.codes import Words
from gguf_kernels.indices import indices_of
from gguf_kernels.product.work import output_rows, tile_start
from gguf_kernels.tiles import column_at, input_column, load_step, operand_weights


@triton.jit
def accumulate(
    inputs: Words,
    weights: Words,
    columns: Words,
    table: tl.tensor,
    first_step: tl.tensor,
    stop_step: tl.tensor,
    READER: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    X, x_stride, origin, tokens, outputs_per_input, _, _ = inputs
    total = tl.full((TILING.rows, TILING.tokens), 0.0, tl.float32)
    row, token = indices_of(total, False)
    target = output_rows(origin, token, tokens)
    starts = X + (target // outputs_per_input).to(tl.int64) * x_stride
    tile = tile_start(weights, row // 64)
    for step in range(first_step, stop_step):
        words = load_step(tile, row, tl.arange(0, 4)[None, :], step, columns, READER)
        for half in tl.static_range(2):
            column = (128 * step + column_at(64 * half + tl.arange(0, 64)))[:, None]
            x = tl.load(
                starts + input_column(column, HEADS), mask=(target >= 0) & (column < 32 * columns[0]), other=0.0
            )
            total = tl.dot(operand_weights(words, row, table, READER, half), x, total)
    return total
