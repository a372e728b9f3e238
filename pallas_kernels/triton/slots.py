"""Writes whole slots of a pool for torch callers. Torch has no scatter that leaves rows out."""

import triton
import triton.language as tl
from triton.language import constexpr

#: Elements for each program.
BLOCK = 2048


@triton.jit(do_not_specialize=["values_row"])
def put(
    pool: tl.tensor, slots: tl.tensor, values: tl.tensor, values_row: tl.tensor,
    POOL_ROW: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Sets `pool[slots]`, but where a slot is negative. Each slot is `WIDTH` dense elements."""
    parts = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // parts).to(tl.int64)
    element = tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    if slot >= 0:
        value = tl.load(values + row * values_row + element, element < WIDTH)
        tl.store(pool + slot * POOL_ROW + element, value, element < WIDTH)
