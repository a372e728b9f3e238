"""`x @ weight` for a few rows of `x` and several weights, in one launch.

With so few rows the time goes into reading the weights. A block owns a strip of one weight's
columns. One warpgroup streams the strip and `x` through a ring of tiles, and each of the others
multiplies 64 rows of `x`. Where there are too few strips to keep the memory busy, the blocks of a
cluster divide a strip's rows, and add up their float32 sums in a fixed order.

Prefetching the weights before `await_inputs` made a layer slower on an H100.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, meet
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, unravel, warpgroup
from pallas_kernels.mosaic.layouts import F32, MMA, Tile, full, load
from pallas_kernels.mosaic.products.tile_products import Product, begin, finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, tiles
from pallas_kernels.mosaic.windows import Window, arrive_when_fetched, drain_fetches, part, publish
from pallas_kernels.spec import NARROW, Array

MAX_ROWS = 256
#: A strip's width in tiles, and the length of the ring.
BANDS, STAGES = 2, 4
SUMS = Tile.by_rows(lanes=16, vector=4)


class Ring(NamedTuple):
    x: Ref
    weights: Ref
    filled: Ref
    drained: Ref


def serves(x: Array, weight: Array) -> bool:
    """Rows are copied 16 bytes at a time.

    A weight that is taller than wide has few strips, and past one tile of rows cuBLAS is faster.
    """
    aligned = all(size > 0 and size % 8 == 0 for size in weight.shape)
    most = TILE if NARROW < weight.shape[1] < weight.shape[0] else MAX_ROWS
    return aligned and 0 < x.shape[0] <= most and weight.dtype in (jnp.bfloat16, jnp.float16)


def count_splits(x: Array, weights: Sequence[Array]) -> int:
    """The blocks that divide a strip: 1, 2, 4 or 8."""
    strips = sum(ceil_div(w.shape[1], BANDS * TILE) for w in weights)
    splits = 1
    while splits < 8 and strips * splits < 0.7 * target.current().device.sms:
        splits *= 2
    while splits > 1 and x.shape[1] < 4 * TILE * splits:
        splits //= 2
    return splits


def project(x: Array, weights: Sequence[Array]) -> tuple[Array, ...]:
    (rows, depth), width, splits = x.shape, BANDS * TILE, count_splits(x, weights)
    workers, steps = ceil_div(rows, TILE), ceil_div(depth, splits * TILE)
    ends = [0, *itertools.accumulate(ceil_div(w.shape[1], width) for w in weights)]
    filled, drained = (copies.Barriers(STAGES, warpgroups=count) for count in (1, workers))

    def body(
        block: jax.Array, x: Ref, weights: list[Ref], outs: list[Ref], ring: Ring, *cluster: Ref
    ) -> None:
        strip, split = unravel(block, (ends[-1], splits))
        role, top = warpgroup(workers + 1), split * steps * TILE

        def with_own(matrices: list[Ref], work: Callable[[Ref, jax.Array], None]) -> None:
            """Calls `work` with this block's matrix, and the number of its strip in there."""
            for matrix, (first, end) in zip(matrices, itertools.pairwise(ends), strict=True):
                is_own = (strip >= first) & (strip < end)
                pl.when(is_own)(functools.partial(work, matrix, strip - first))

        def feed(weight: Ref, own: jax.Array) -> None:
            @pl.loop(0, steps)
            def _step(i: jax.Array) -> None:
                (passed, stage), k = unravel(i, (steps, STAGES)), top + i * TILE
                pl.when(passed > 0)(lambda: copies.wait(ring.drained.at[stage], passed - 1))
                for band in range(BANDS):
                    column = own * width + band * TILE
                    size = part(depth, k), part(weight.shape[1], column)
                    Window(weight, k, column, *size).fetch(ring.weights.at[stage, band])
                for worker, row in enumerate(range(0, rows, TILE)):
                    size = part(rows, row), part(depth, k)
                    Window(x, row, k, *size).fetch(ring.x.at[stage, worker])
                arrive_when_fetched(ring.filled.at[stage])

            drain_fetches()

        def multiply(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            passed, stage = unravel(i, (steps, STAGES))
            copies.wait(ring.filled.at[stage], passed)
            publish()
            left, rights = ring.x.at[stage, role], (ring.weights.at[stage, j] for j in range(BANDS))
            sums = finish([begin([Product(left, y)], s) for y, s in zip(rights, sums, strict=True)])
            pl.when(i + STAGES < steps)(lambda: copies.arrive(ring.drained.at[stage]))
            return sums

        def write(sums: list[jax.Array], row: jax.Array, tile: Tile) -> None:
            def to(out: Ref, own: jax.Array) -> None:
                for band, total in enumerate(sums):
                    column = own * width + band * TILE
                    size = jnp.minimum(rows - row, len(total)), part(out.shape[1], column)
                    Window(out, row, column, *size).write(total, tile)

            with_own(outs, to)

        def add_up(sums: list[jax.Array], partials: Ref, barrier: Ref) -> None:
            for band, total in enumerate(sums):
                own = partials.at[strip, split, band]
                Window(own, role * TILE, 0, part(rows, role * TILE)).write(total, MMA)
            meet(barrier)
            row = role * TILE + split * (share := TILE // splits)

            def whole(band: int) -> jax.Array:
                terms = (partials.at[strip, i, band, pl.ds(row, share)] for i in range(splits))
                return functools.reduce(operator.add, (load(y, SUMS.layout) for y in terms))

            pl.when(row < rows)(lambda: write([*map(whole, range(BANDS))], row, SUMS))

        filled.initialize(ring.filled)
        drained.initialize(ring.drained)
        await_inputs()
        pl.when(role == workers)(lambda: with_own(weights, feed))

        @pl.when(role < workers)
        def _work() -> None:
            sums = lax.fori_loop(0, steps, multiply, [full(SQUARE, 0, MMA.layout)] * BANDS)
            add_up(sums, *cluster) if cluster else write(sums, role * TILE, MMA)

    outs = [Output((rows, w.shape[1]), x.dtype) for w in weights]
    stacks = (tiles(STAGES, count, dtype=x.dtype) for count in (workers, BANDS))
    buffers = [x, list(weights), outs, Ring._make([*stacks, filled.scratch(), drained.scratch()])]
    if splits > 1:
        buffers.append(Output((ends[-1], splits, BANDS, workers * TILE, TILE), F32))
        buffers.append(plgpu.ClusterBarrier(collective_axes=("cluster",), num_arrivals=workers))
    blocks, groups = ends[-1] * splits, workers + 1
    made = launch(body, *buffers, name="project", blocks=blocks, cluster=splits, warpgroups=groups)
    return made[: len(weights)]
