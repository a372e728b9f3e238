"""For a few rows of `x` and several weights, in one launch:

    y = (x * (offset + norm_weight)) @ weight / sqrt(mean(x^2) + eps)
    out = y + residual, or silu(y_gate) * y_up + residual

The weights are cut into bands of 64 columns, and a block owns a strip of a few bands, or several
in turn, for up to 128 rows of `x`. If there are too few strips to keep the memory busy, a cluster's
blocks divide a strip's rows.

The kernel does not start before the one ahead of it has ended. Its blocks would crowd onto the SMs
that were free and share their paths to memory, and a prefetch delays that kernel by what it saves.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.cluster_sums import SHARE, Exchange, Post, Sums
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index
from pallas_kernels.mosaic.launch import Output, launch, unravel
from pallas_kernels.mosaic.layouts import F32, MMA, Tile
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.products.tile_products import begin_wide
from pallas_kernels.mosaic.tile_copies import Source
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.mosaic.windows import Window, publish
from pallas_kernels.projection.plan import Plan, count_bands, plan_for
from pallas_kernels.projection.ring import Ring, Signals, Stages
from pallas_kernels.spec import Array, InputNorm


class Operands(NamedTuple):
    x: Ref
    weights: list[Ref]
    norm_weight: Ref | None
    residual: Ref | None
    outs: list[Ref]


def project(
    x: Array,
    weights: Sequence[Array],
    norm_weight: Array | None,
    residual: Array | None,
    *,
    norm: InputNorm,
    swiglu: bool,
    plan: Plan | None = None,
) -> tuple[Array, ...]:
    plan = plan or plan_for(x, weights, swiglu, target.current().device)
    strips, joined = plan.count_strips(weights), plan.count_joined(x)
    grid = strips, plan.count_panels(x) // joined, plan.splits, joined
    exchange = Exchange(plan.splits, plan.workers, plan.height, plan.bands, joined)

    def body(block: jax.Array, operands: Operands, memory: Any, signals: Any, post: Post) -> None:
        (stages, terms), (first, group, split, panel) = memory, unravel(block, grid)
        row = (group * joined + panel) * (plan.workers * plan.height)

        def strip_of(ring: Ring) -> Strip:
            return Strip(plan, operands, norm, swiglu, ring.turn * strips + first)

        def feed(ring: Ring) -> None:
            ring.feed(operands.x, operands.norm_weight, row, split, strip_of(ring).fill)
            if post:
                exchange.stand_by()

        def work(ring: Ring, worker: jax.Array) -> None:
            strip, rows = strip_of(ring), Rows(row + worker * plan.height, plan.height, MMA, TILE)
            if post:
                start, size = exchange.own_rows()
                rows = Rows(rows.first + start, size, SHARE, exchange.share)
            residual = strip.read_residual(rows)
            sums = ring.multiply(worker, _product, plus_one=norm.offset == 1)
            sums = exchange.add_up(sums, worker, terms, post) if post else sums
            spare = None if post or plan.height < TILE else ring.own_x(worker, ring.steps - 1)
            strip.write(strip.outputs(sums, residual, rows.tile), rows, spare)
            ring.release(ring.steps - 1)

        if post:
            exchange.open(post)
        Ring(plan, operands.x.shape[1], stages, signals).run(feed, work)
        if post:
            exchange.close()

    outs = [Output((x.shape[0], w.shape[1]), x.dtype) for w in (weights[:1] if swiglu else weights)]
    norm_weight = None if norm_weight is None else norm_weight.reshape(1, -1)
    stacks = [(plan.bands, plan.depth, TILE)] + [(2, plan.depth, plan.sliver)] * (plan.sliver > 0)
    made = launch(
        body,
        Operands(x, [*weights], norm_weight, residual, outs),
        exchange.over(Stages.scratch(plan, x.dtype, stacks, norm_weight is not None)),
        Signals.of(plan).scratch(),
        exchange.post(math.prod(grid)),
        name="project",
        blocks=math.prod(grid),
        cluster=plan.splits * joined,
        warpgroups=plan.workers + 1,
        shares_memory=False,
    )
    return made[: len(outs)]


def _product(lefts: list[jax.Array], stacks: list[Ref], sums: list[jax.Array]) -> list[jax.Array]:
    rest = iter(sums)
    return [y for x in stacks for y in begin_wide(lefts, x, [*itertools.islice(rest, x.shape[0])])]


class Band(NamedTuple):
    """Some columns of one of the outputs."""

    which: Index
    column: jax.Array
    width: int = TILE


class Rows(NamedTuple):
    """The rows of the outputs that a worker writes, and the tiles that hold them."""

    first: jax.Array
    size: Index
    tile: Tile
    height: int

    def window(self, matrix: Ref, band: Band) -> Window:
        rows = jnp.minimum(matrix.shape[0] - self.first, self.size)
        columns = jnp.clip(matrix.shape[1] - band.column, 0, band.width)
        return Window(matrix, self.first, band.column, rows, columns)


class Strip(NamedTuple):
    """What a block does in one turn."""

    plan: Plan
    operands: Operands
    norm: InputNorm
    swiglu: bool
    number: jax.Array

    def fill(self, top: jax.Array, stacks: list[Ref]) -> list[tuple[Source, Ref]]:
        """With SwiGLU, each band of the gate is followed by the same band of the values."""
        weights = self.operands.weights
        choices = [[weight] for weight in weights] if self.swiglu else [weights]
        sources = (Source(x, y.which, top, y.column) for y in self._bands() for x in choices)
        tiles = (stack.at[i] for stack in stacks for i in range(stack.shape[0]))
        return [*zip(sources, tiles, strict=True)]

    def read_residual(self, rows: Rows) -> list[jax.Array]:
        if (residual := self.operands.residual) is None:
            return []
        return [
            rows.window(residual, band).read(rows.tile, (rows.height, band.width))
            for band in self._bands()
        ]

    def outputs(self, sums: Sums, residual: list[jax.Array], tile: Tile) -> list[jax.Array]:
        tiles, squares = sums
        if squares is not None:
            scale = lax.rsqrt(squares * (1 / self.operands.x.shape[1]) + self.norm.eps)
            tiles = [y * tile.rows(scale, y.shape) for y in tiles]
        if self.swiglu:
            tiles = [jax.nn.silu(g) * up for g, up in zip(tiles[::2], tiles[1::2], strict=True)]
        if residual:
            tiles = [y + more.astype(F32) for y, more in zip(tiles, residual, strict=True)]
        # Without `narrow`'s barrier each sum would be finished under its own store's branch.
        return [narrow(y, self.operands.x.dtype) for y in tiles]

    def write(self, tiles: list[jax.Array], rows: Rows, spare: Ref | None) -> None:
        """Whole lines are stored faster, so full tiles pass through any `spare` one."""

        def write(out: Ref, band: Band, y: jax.Array) -> None:
            if spare is not None and band.width == TILE:
                rows.window(out, band).write_through(spare, y)
            else:
                rows.window(out, band).write(y, rows.tile)

        for band, y in zip(self._bands(), tiles, strict=True):
            for i, out in enumerate(self.operands.outs):
                pl.when(band.which == i)(functools.partial(write, out, band, y))
        if spare is not None and self.plan.turns > 1:
            publish()  # The copy engine will overwrite it.

    def _bands(self) -> list[Band]:
        """The strip's bands of the outputs, and then any sliver.

        The outputs' bands are numbered in a row, and any that are left over lie beyond the last.
        """
        count, bands = self.plan.bands // (2 if self.swiglu else 1), []
        widths = [count_bands([out]) for out in self.operands.outs[:-1]]
        for band in (self.number * count + i for i in range(count)):
            which, own = jnp.int32(0), band
            for start in itertools.accumulate(widths):
                which = lax.select(band >= start, which + 1, which)
                own = lax.select(band >= start, band - start, own)
            bands.append(Band(which, own * TILE))
        if sliver := self.plan.sliver:
            strips = self.plan.count_strips(self.operands.weights) * self.plan.turns
            bands.append(Band(0, strips * count * TILE + self.number * sliver, sliver))
        return bands
