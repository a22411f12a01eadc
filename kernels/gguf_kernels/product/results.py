"""From a program's sums to the output.

Programs that share an output tile store their parts in float32, and these are added up in the programs' order. For a
dense layer, where a tile may have a dozen parts, the kernel in `parts` does that. An expert's tile has few,
and the program that arrives last adds them up.
"""

import triton
import triton.language as tl

from gguf_kernels.formats.codes import Words
from gguf_kernels.indices import for_storing, indices_of
from gguf_kernels.product.work import output_rows


@triton.jit
def write(
    total: tl.tensor, output: Words, bias: tl.tensor, origin: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr
) -> None:
    Y, y_stride, rows_left = output
    if bias is not None:
        row, _ = indices_of(total, not TILING.is_portable)
        total += tl.load(bias + row, mask=row < rows_left)
    values = for_storing(total.to(Y.dtype.element_ty).permute(1, 0), not TILING.is_portable)
    token, row = indices_of(values, not TILING.is_portable)
    APART: tl.constexpr = 4 * TILING.warps
    target = output_rows(origin + token % APART, token // APART * APART, tokens)
    tl.store(Y + target.to(tl.int64) * y_stride + row, values, mask=(target >= 0) & (row < rows_left))


@triton.jit
def part_slot(start: tl.tensor, part: tl.tensor, origin: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr) -> Words:
    """The address of each value of a part, [pairs of tokens, 2 * rows], and whether its token exists."""
    pair, place = indices_of(part, not TILING.is_portable)
    # A thread's pairs are four apart. Added last, that part is a constant, and takes no register for each address.
    addresses = start + (pair % 4 * (2 * TILING.rows) + place) + pair // 4 * (8 * TILING.rows)
    return addresses, output_rows(origin + pair % 4 * 2, pair // 4 * 8, tokens) >= 0


@triton.jit
def store_part(
    total: tl.tensor,
    Parts: tl.tensor,
    opens_tile: tl.tensor,
    origin: tl.tensor,
    tokens: tl.tensor,
    TILING: tl.constexpr,
) -> Words:
    """Of a program's two slots, the second is for a tile that it opens. Returns the `part_slot` of program 0."""
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    # In this order a thread's values, of two rows and two tokens, make one vector.
    part = total.reshape(ROWS // 16, 2, 8, TOKENS // 2, 2).permute(3, 0, 2, 1, 4).reshape(TOKENS // 2, 2 * ROWS)
    own = (2 * tl.program_id(0) + opens_tile) * (ROWS * TOKENS)
    addresses, live = part_slot(Parts + own, part, origin, tokens, TILING)
    tl.store(addresses, part, mask=live)
    return addresses - own, live


@triton.jit
def sum_parts(slot: Words, first: tl.tensor, last: tl.tensor, SLOT_SIZE: tl.constexpr, TILING: tl.constexpr) -> Words:
    """The tile that programs `first` to `last` have stored."""
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    AT_ONCE: tl.constexpr = TILING.parts_at_once
    at, live = slot
    part = tl.load(at + (2 * first + 1) * SLOT_SIZE, mask=live, other=0.0, cache_modifier=".cg")
    for batch in range(first + 1, last + 1, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            other = batch + offset
            part += tl.load(at + 2 * other * SLOT_SIZE, mask=live & (other <= last), other=0.0, cache_modifier=".cg")
    return part.reshape(TOKENS // 2, ROWS // 16, 8, 2, 2).permute(1, 3, 2, 0, 4).reshape(ROWS, TOKENS)


@triton.jit
def arrives_last(Arrivals: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Count this program in, once its part is stored. The last leaves the count at zero."""
    tl.debug_barrier()
    is_last = tl.atomic_add(Arrivals + first, 1, sem="acq_rel") == last - first
    tl.store(Arrivals + first, 0, mask=is_last)
    return is_last
