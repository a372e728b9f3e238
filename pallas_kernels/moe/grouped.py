"""Multiplies each expert's rows by its own weights, which are read where they lie.

A block has up to 64 rows of one expert, and two tiles of columns: neighbours, or under SwiGLU one
of the gate and the same one of the values.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.gates import sigmoid
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, await_inputs, pick, sync
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, unravel
from pallas_kernels.mosaic.layouts import F32, WARP, iota
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.squares import zeros
from pallas_kernels.mosaic.tiles import TILE, get, tiles
from pallas_kernels.mosaic.warps import uniform, warp_cumsum, warp_max
from pallas_kernels.mosaic.windows import Window, await_groups, drain_fetches, end_group
from pallas_kernels.spec import Array

#: Each has a tile of the rows, and two of weights.
STAGES = 4


def obstacle(rows: Array, weights: Array, **_: Any) -> str | None:
    if rows.dtype == F32:
        return "the grouped product needs bfloat16 or float16"
    if any(size % TILE for size in weights.shape[1:]):
        return f"the grouped product needs widths that are multiples of 64, got {weights.shape[1:]}"
    return None


def product(
    rows: Array, offsets: Array, weights: Array, values: Array, *, transposed: bool
) -> tuple[Array]:
    (count, inputs), outputs = rows.shape, weights.shape[1 if transposed else 2]
    each = 2 if values is None else 1
    grid = min(count, count // TILE + weights.shape[0]), ceil_div(outputs, each * TILE)

    def body(block: jax.Array, rows: Ref, offsets: Ref, matrices: Any, out: Ref, smem: Ref) -> None:
        number, column = unravel(block, grid)
        await_inputs()
        expert, first, height = _find_tile(offsets, number, count)
        columns = [jnp.minimum((column * each + i) * TILE, outputs - TILE) for i in (0, each - 1)]

        @pl.when(height > 0)
        def _multiply() -> None:
            rights = [(x.at[expert], y) for x, y in zip(matrices, columns, strict=True)]
            sums = _sums(Window(rows, first, 0, height, inputs), rights, transposed, smem)
            sums = sums if values is None else [sums[0] * sigmoid(sums[0]) * sums[1]]
            sync()
            for x, start in zip(sums, columns, strict=False):
                Window(out, first, start, height).write_through(smem.at[0, 0], x)

    buffers = Output((count, outputs), rows.dtype), tiles(STAGES, 3, dtype=rows.dtype)
    matrices = weights, weights if values is None else values
    blocks = grid[0] * grid[1]
    return (launch(body, rows, offsets, matrices, *buffers, name="grouped", blocks=blocks)[0],)


def _sums(
    rows: Window, rights: Sequence[tuple[Ref, jax.Array]], transposed: bool, smem: Ref
) -> list[jax.Array]:
    """The `rows` times a tile of columns of each matrix."""
    steps = rows.matrix.shape[1] // TILE

    def fetch(step: Index) -> None:
        @pl.when(jnp.asarray(step < steps))
        def _inside() -> None:
            stage = smem.at[step & (STAGES - 1)]
            rows.tile(step).fetch(stage.at[0])
            for i, (matrix, column) in enumerate(rights, 1):
                corner = (column, step * TILE) if transposed else (step * TILE, column)
                Window(matrix, *corner).fetch(stage.at[i])

        end_group()

    def add(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        await_groups(STAGES - 2)
        fetch(step + STAGES - 1)
        stage = smem.at[step & (STAGES - 1)]
        left = get(stage.at[0], rows.matrix.dtype)
        pairs = enumerate(sums, 1)
        return finish(
            [begin((left, stage.at[i]), start=x, transposed=transposed) for i, x in pairs]
        )

    pl.loop(0, STAGES - 1)(fetch)
    sums = lax.fori_loop(0, steps, add, [zeros() for _ in rights])
    drain_fetches()
    return sums


def _find_tile(offsets: Ref, number: jax.Array, rows: int) -> list[jax.Array]:
    """The expert, the first row and the height of a tile. Each lane looks at a run of experts."""
    experts = offsets.shape[0] - 1
    run = range(ceil_div(experts, WARP) + 1)
    own = [jnp.minimum(iota(WARP) * run[-1] + i, experts) for i in run]
    ends = [jnp.clip(pick(offsets, x, size=WARP), 0, rows) for x in own]
    counts = [(jnp.maximum(ends[i + 1] - ends[i], 0) + TILE - 1) >> 6 for i in run[:-1]]
    total = sum(counts[1:], counts[0])
    nth, found = number - (warp_cumsum(total) - total), [0 * total] * 3
    for i, count in enumerate(counts):
        first = ends[i] + nth * TILE
        tile = own[i], first, jnp.minimum(ends[i + 1] - first, TILE)
        found = [jnp.where((nth >= 0) & (nth < count), *x) for x in zip(tile, found, strict=True)]
        nth -= count
    return [uniform(warp_max(x)) for x in found]
