"""Bringing activations into the form that the matmul reads, with a gated activation on the way if one is due."""

from collections.abc import Sequence

import torch
import torch.nn.functional as functional
import triton
import triton.language as tl

from gguf_kernels.device import card_of
from gguf_kernels.formats import GROUP
from gguf_kernels.layout import Layout
from gguf_kernels.ops import aligned_copy
from gguf_kernels.primitives import await_inputs
from gguf_kernels.product import tuning
from gguf_kernels.product.parts import SharedTiles, read_tiles, sum_into
from gguf_kernels.tiles import heads_of, input_column

ACTIVATIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swigluoai": lambda gate, up: functional.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),
}
"""In torch, for devices without Triton. `_gated` has the same."""
PROGRAM_TOKENS = 16


def require_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {name!r}. The known ones are {sorted(ACTIVATIONS)}")


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        opening = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        opening = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        opening = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate, up = tl.minimum(gate, 7.0), tl.clamp(up, -7.0, 7.0) + 1.0
        opening = tl.sigmoid(1.702 * gate)
    return gate * opening * up


@triton.jit
def _store_step(target: tl.tensor, x: tl.tensor, live: tl.tensor, OPERAND_ORDER: tl.constexpr) -> None:
    x = x.to(target.dtype.element_ty)
    if OPERAND_ORDER:
        x = x.reshape(x.shape[0], 4, 16, 2).permute(0, 2, 1, 3).reshape(x.shape[0], 128)
    tl.store(target, x, mask=live)


@triton.jit(do_not_specialize=["tokens"])
def gguf_prepare(
    X: tl.tensor,
    Out: tl.tensor,
    x_stride: int,
    width: int,
    tokens: int,
    HEADS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OPERAND_ORDER: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    steps = tl.cdiv(width, 128)
    token = (tl.program_id(0) // steps * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % steps * 128 + tl.arange(0, 128))[None, :]
    source, held = X + token * x_stride + input_column(column, HEADS), (token < tokens) & (column < width)
    await_inputs(OVERLAP)
    x = tl.load(source, mask=held, other=0.0)
    if ACTIVATION is not None:
        x = _gated(x.to(tl.float32), tl.load(source + width, mask=held, other=0.0).to(tl.float32), ACTIVATION)
    _store_step(Out + token * (steps * 128) + column, x, token < tokens, OPERAND_ORDER)


@triton.jit(do_not_specialize=["tokens", "steps", "programs"])
def gguf_sum_and_gate(
    Parts: tl.tensor,
    Y: tl.tensor,
    Out: tl.tensor,
    width: int,
    tokens: int,
    steps: int,
    programs: int,
    ACTIVATION: tl.constexpr,
    OPERAND_ORDER: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """`gguf_sum_parts` and `gguf_prepare` in one, between a feed-forward block's two matmuls."""
    ROWS: tl.constexpr = SLICE.rows
    start, origin, column = tl.program_id(0) * 128, tl.program_id(1) * SLICE.tokens, tl.arange(0, 256 // ROWS) * ROWS
    row_tile = (start + column // 128 * width + column % 128) // ROWS
    both = read_tiles(Parts, Y, row_tile, origin, (2 * width, tokens, steps, programs), TOKENS, SLICE)
    gate, up = both.reshape(SLICE.tokens, 2, 128).permute(0, 2, 1).split()
    token = origin + tl.arange(0, SLICE.tokens)[:, None]
    target = Out + token * width + start + tl.arange(0, 128)[None, :]
    _store_step(target, _gated(gate, up, ACTIVATION), token < tokens, OPERAND_ORDER)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Rows that start at multiples of 16 elements and are whole groups long. Any other would be a new variant."""
    if x.shape[1] % GROUP:
        return functional.pad(x, (0, -x.shape[1] % GROUP)).contiguous()
    if x.stride(1) != 1 or x.stride(0) % 16 or x.data_ptr() % 16:
        return x.new_empty(x.shape).copy_(x)
    return x


def prepared(
    x: torch.Tensor, layout: Layout, tile: int, dtype: torch.dtype, activation: str | None = None
) -> torch.Tensor:
    """`x` as `multiply` wants it for this `tile`, or in column order for a tile of 0.

    With an `activation`, `x` is the gate's columns followed by the up projection's.
    """
    card, steps = card_of(x.device), layout.slabs[0].steps
    reorder = tuning.uses_warpgroups(card, layout, tile)
    if activation is None:
        x = aligned(x)
        if not reorder:
            return x
    else:
        x = aligned_copy(x, x.dtype)
    out = torch.empty(len(x), steps * 128, dtype=dtype, device=x.device)
    gguf_prepare[(triton.cdiv(len(x), PROGRAM_TOKENS) * steps,)](
        *(x, out, x.stride(0), layout.width, len(x), heads_of(layout if reorder else None)),
        *(activation, reorder, PROGRAM_TOKENS, card.overlaps_launches),
        **card.early_start,
    )
    return out


def prepared_from_parts(
    x: torch.Tensor, shared: Sequence[SharedTiles], layout: Layout, tile: int, activation: str
) -> torch.Tensor:
    """`prepared`, for the output of a matmul whose `shared` tiles have yet to be added up."""
    is_one_slab = bool(shared) and shared[0].slab.rows == x.shape[1]
    if not is_one_slab or layout.width % 128 or layout.interleave or x.numel() >= 1 << 31:
        sum_into(x, shared, None)
        return prepared(x, layout, tile, x.dtype, activation)
    (parts,), out = shared, x.new_empty(len(x), layout.width)
    gguf_sum_and_gate[(layout.width // 128, triton.cdiv(len(x), parts.slice.tokens))](
        *(parts.slots, x, out, layout.width, len(x), parts.slab.steps, parts.programs, activation),
        *(tuning.uses_warpgroups(card_of(x.device), layout, tile), parts.tiling.tokens, parts.slice),
        **parts.options,
    )
    return out
