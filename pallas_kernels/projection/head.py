"""The word with the largest logit for each row of `x`, without writing the logits.

A strip is some of the words. The kernel gives its best for each row, and XLA the best of those.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.launch import Output, launch, unravel
from pallas_kernels.mosaic.layouts import F32, I32, MMA
from pallas_kernels.mosaic.products.tile_products import begin_across
from pallas_kernels.mosaic.tile_copies import Source
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.projection.plan import Plan, plan_for_head
from pallas_kernels.projection.ring import Ring, Signals, Stages
from pallas_kernels.spec import Array


def likeliest(x: Array, head: Array, plan: Plan | None = None) -> tuple[jax.Array]:
    """`head` is [words, inputs]. Of equal logits the first wins."""
    (words, inputs), device = head.shape, target.current().device
    transposed = [jax.ShapeDtypeStruct((inputs, words), head.dtype)]
    plan = plan or plan_for_head(x, transposed, device)
    grid = strips, panels = plan.count_strips(transposed), plan.count_panels(x)

    def body(block: jax.Array, x: Ref, head: Ref, peaks: Ref, ids: Ref, *scratch: Any) -> None:
        first, panel = unravel(block, grid)

        def start(ring: Ring) -> jax.Array:
            """The last strips overlap, since a word beyond the end would have a logit of zero."""
            return jnp.minimum((ring.turn * strips + first) * plan.width, words - plan.width)

        def feed(ring: Ring) -> None:
            def fill(top: jax.Array, stacks: list[Ref]) -> list[tuple[Source, Ref]]:
                tiles = enumerate(stacks[0].at[i] for i in range(plan.depth // TILE))
                return [(Source([head], 0, start(ring), top + i * TILE), y) for i, y in tiles]

            ring.feed(x, None, panel * (plan.workers * plan.height), 0, fill)

        def work(ring: Ring, worker: jax.Array) -> None:
            tiles, _ = ring.multiply(worker, lambda x, stacks, y: begin_across(x, stacks[0], y))
            ring.release(ring.steps - 1)
            peak, column = _best(tiles)
            place = ring.turn * strips + first, pl.ds((panel * plan.workers + worker) * TILE, TILE)
            store(peaks.at[place], peak)
            store(ids.at[place], column + start(ring))

        Ring(plan, inputs, *scratch).run(feed, work)

    shape = strips * plan.turns, panels * plan.workers * TILE
    stages = Stages.scratch(plan, x.dtype, [(plan.depth // TILE, plan.width, TILE)], False)
    buffers = x, head, Output(shape, F32), Output(shape, I32), stages, Signals.of(plan).scratch()
    sizes: Any = {"blocks": math.prod(grid), "warpgroups": plan.workers + 1}
    peaks, ids = (y[:, : len(x)] for y in launch(body, *buffers, name="likeliest", **sizes))
    return (ids[peaks.argmax(axis=0), jnp.arange(len(x))],)


def _best(tiles: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Each row's largest value in tiles that lie side by side, and the first column that has it."""
    peak = functools.reduce(jnp.maximum, tiles).max(axis=1)
    peaks, last = MMA.rows(peak, SQUARE), len(tiles) * TILE - 1
    column = MMA.indices(SQUARE)[1]
    columns = (jnp.where(y < peaks, last, column + i * TILE) for i, y in enumerate(tiles))
    return peak, functools.reduce(jnp.minimum, columns).min(axis=1)
