"""For a few rows of `x` and several weights, in one launch:

    y = (x * (offset + norm_weight)) @ weight / sqrt(mean(x^2) + eps)
    out = y + residual, or silu(y_gate) * y_up + residual

With so few rows the time goes into reading the weights. They are cut into bands of 64 columns, and
a block owns a strip of a few bands, for up to 128 rows of `x`. One warpgroup, the feeder, has the
copy engine stream the strip and `x` through a ring. Each of the others, the workers, takes its rows
of `x` into registers, weights them, adds up their squares, and multiplies. Where there are too few
strips to keep the memory busy, the blocks of a cluster divide a strip's rows.

A block starts while the kernel before it still runs. Until its inputs are ready it prefetches its
weights, no faster than the memory delivers them, or that kernel's loads would queue behind them.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.cluster_sums import SHARE, Boxes, Exchange, Sums
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, await_inputs, clock, sync
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, unravel, warpgroup
from pallas_kernels.mosaic.layouts import F32, MMA, Tile, full, load, swizzled
from pallas_kernels.mosaic.products.tile_products import begin_wide, finish
from pallas_kernels.mosaic.tile_copies import Source, fetch_tiles, prefetch_tiles
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, put, scaled
from pallas_kernels.mosaic.windows import LINES, Window, part
from pallas_kernels.projection.plan import Plan, plan_for
from pallas_kernels.spec import Array, InputNorm


class Operands(NamedTuple):
    x: Ref
    weights: list[Ref]
    norm_weight: Ref | None
    residual: Ref | None
    outs: list[Ref]


class Ring(NamedTuple):
    x: Ref
    weights: Ref
    norm_weight: Ref | None
    filled: Ref
    drained: Ref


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
    strips = ceil_div(sum(ceil_div(w.shape[1], TILE) for w in weights), plan.bands)
    grid = strips, ceil_div(x.shape[0], plan.workers * plan.height), plan.splits
    blocks, warpgroups = grid[0] * grid[1] * grid[2], plan.workers + 1
    filled = copies.Barriers(plan.stages, copies=1)
    drained = copies.Barriers(plan.stages, warpgroups=plan.workers)
    exchange = Exchange(plan.splits, plan.height, plan.bands)

    def body(number: jax.Array, operands: Operands, ring: Ring, boxes: Boxes | None) -> None:
        block = Block(plan, operands, ring, norm, swiglu, *unravel(number, grid))
        role = warpgroup(warpgroups)
        filled.initialize(ring.filled)
        drained.initialize(ring.drained)
        if boxes:
            exchange.open(boxes)
        pl.when(role == plan.workers)(block.feed)

        @pl.when(role < plan.workers)
        def _work() -> None:
            if plan.workers > 1:
                plgpu.set_max_registers(232, action="increase")
            pl.when((role == 0) & (block.row == 0))(block.prefetch)
            await_inputs()
            rows = Rows(block.row + role * plan.height, plan.height, MMA, TILE)
            if boxes:
                first, count = exchange.own_rows()
                rows = Rows(rows.first + first, count, SHARE, exchange.share)
            residual = block.read_residual(rows)
            sums = block.multiply(role)
            block.write(exchange.add_up(sums, boxes) if boxes else sums, residual, rows, role)

        if boxes:
            exchange.close()

    def stack(count: int, rows: int) -> Any:
        return swizzled((plan.stages, count, rows, TILE), x.dtype)

    outs = [Output((x.shape[0], w.shape[1]), x.dtype) for w in (weights[:1] if swiglu else weights)]
    norm_weight = None if norm_weight is None else norm_weight.reshape(1, -1)
    ring = Ring(
        stack(plan.depth // TILE, plan.workers * plan.height),
        stack(plan.bands, plan.depth),
        None if norm_weight is None else stack(plan.depth // TILE, 8),
        filled.scratch(),
        drained.scratch(),
    )
    buffers = (
        Operands(x, [*weights], norm_weight, residual, outs),
        ring,
        exchange.scratch(blocks) if plan.splits > 1 else None,
    )
    made = launch(
        body, *buffers, name="project", blocks=blocks, cluster=plan.splits, warpgroups=warpgroups
    )
    return made[: len(outs)]


class Rows(NamedTuple):
    """The rows of the outputs that a worker writes, and the tiles that hold them."""

    first: jax.Array
    size: Index
    tile: Tile
    height: int

    def window(self, matrix: Ref, column: jax.Array) -> Window:
        rows = jnp.minimum(matrix.shape[0] - self.first, self.size)
        return Window(matrix, self.first, column, rows, part(matrix.shape[1], column))


class Block(NamedTuple):
    plan: Plan
    operands: Operands
    ring: Ring
    norm: InputNorm
    swiglu: bool
    strip: jax.Array
    #: Which rows of `x`, and which of the strip.
    panel: jax.Array
    split: jax.Array

    @property
    def row(self) -> jax.Array:
        return self.panel * (self.plan.workers * self.plan.height)

    @property
    def steps(self) -> int:
        return ceil_div(self.operands.x.shape[1], self.plan.splits * self.plan.depth)

    def prefetch(self) -> None:
        """Ends early once the ring's first stage is filled."""
        count, start = min(self.plan.head_start, self.steps), clock()

        def goes_on(step: jax.Array) -> jax.Array:
            is_filled = copies.wait_until(self.ring.filled.at[0], start + step * self.plan.pace)
            return (step < count) & ~is_filled

        def prefetch(step: jax.Array) -> jax.Array:
            prefetch_tiles(self._weights(step), self.plan.depth)
            return step + 1

        if count and not target.interpreting():
            lax.while_loop(goes_on, prefetch, jnp.int32(0))

    def feed(self) -> None:
        (x, _, norm_weight, *_), ring = self.operands, self.ring
        if self.plan.workers > 1:
            plgpu.set_max_registers(40, action="decrease")
        await_inputs()

        @pl.loop(0, self.steps)
        def _step(step: jax.Array) -> None:
            (passed, stage), pairs = unravel(step, (self.steps, self.plan.stages)), []
            for i in range(self.plan.depth // TILE):
                column = self._top(step) + i * TILE
                pairs.append((Source([x], 0, self.row, column), ring.x.at[stage, i]))
                if ring.norm_weight is not None:
                    source = Source([norm_weight], 0, 0, column)
                    pairs.append((source, ring.norm_weight.at[stage, i]))
            pairs += [(y, ring.weights.at[stage, i]) for i, y in enumerate(self._weights(step))]
            pl.when(passed > 0)(lambda: copies.wait(ring.drained.at[stage], passed - 1))
            fetch_tiles(pairs, ring.filled.at[stage])

    def multiply(self, worker: jax.Array) -> Sums:
        """The products, and with a norm the sum of the squares in each row of `x`."""
        plan, ring = self.plan, self.ring

        def add(step: jax.Array, carry: Any, is_last: bool = False) -> Any:
            """The next stage's `x` is prepared while the tensor cores multiply this one's."""
            (tiles, lefts, squares), stage = carry, lax.rem(step, plan.stages)
            tiles = begin_wide(lefts, ring.weights.at[stage], tiles)
            if not is_last:
                lefts, squares = self._take_x(worker, step + 1, squares)
            tiles = finish(tiles)
            pl.when(step + plan.stages < self.steps)(lambda: copies.arrive(ring.drained.at[stage]))
            return tiles, lefts, squares

        squares = None if ring.norm_weight is None else full((TILE, 8), 0, MMA.layout)
        zeros = [full(SQUARE, 0, MMA.layout)] * plan.bands
        carry, pairs = (zeros, *self._take_x(worker, jnp.int32(0), squares)), (self.steps - 1) // 2
        # In pairs, because each `x` needs registers that the running product does not read.
        carry = lax.fori_loop(0, pairs, lambda i, old: add(2 * i + 1, add(2 * i, old)), carry)
        for step in range(2 * pairs, self.steps):
            carry = add(jnp.int32(step), carry, is_last=step == self.steps - 1)
        tiles, _, squares = carry
        return Sums(tiles, None if squares is None else squares.sum(axis=1))

    def read_residual(self, rows: Rows) -> list[jax.Array]:
        if (residual := self.operands.residual) is None:
            return []
        windows = (rows.window(residual, column) for _, column in self._bands())
        return [window.read(rows.tile, (rows.height, TILE)) for window in windows]

    def write(self, sums: Sums, residual: list[jax.Array], rows: Rows, worker: jax.Array) -> None:
        tiles, outs = sums.tiles, self.operands.outs
        if sums.per_row is not None:
            scale = lax.rsqrt(sums.per_row * (1 / self.operands.x.shape[1]) + self.norm.eps)
            tiles = [y * rows.tile.rows(scale, y.shape) for y in tiles]
        if self.swiglu:
            tiles = [
                jax.nn.silu(gate) * up for gate, up in zip(tiles[::2], tiles[1::2], strict=True)
            ]
        if residual:
            tiles = [y + more.astype(F32) for y, more in zip(tiles, residual, strict=True)]
        if self.plan.height == TILE and self.plan.splits == 1:
            # Whole lines are stored faster, so the tiles pass through the ring, which is now idle.
            places = [self._own_x(worker, *divmod(i, self.plan.depth // TILE)) for i in range(len(tiles))]
            for place, y in zip(places, tiles, strict=True):
                put(place, y)
            sync()
            tiles, rows = [load(x, LINES.layout, x.dtype) for x in places], rows._replace(tile=LINES)

        def write(out: Ref, column: jax.Array, y: jax.Array) -> None:
            rows.window(out, column).write(y, rows.tile)

        for (which, column), y in zip(self._bands(), tiles, strict=True):
            for i, out in enumerate(outs):
                pl.when(which == i)(functools.partial(write, out, column, y.astype(out.dtype)))

    def _take_x(
        self, worker: jax.Array, step: jax.Array, squares: jax.Array | None
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Waits for a stage. Returns its `x` times the norm's weight, and adds to `squares`."""
        plan, ring, lefts = self.plan, self.ring, []
        passed, stage = unravel(step, (self.steps, plan.stages))
        copies.wait(ring.filled.at[stage], passed)
        for i in range(plan.depth // TILE):
            x = get(self._own_x(worker, stage, i), ring.x.dtype, rows=plan.height)
            if squares is not None and ring.norm_weight is not None:
                wide = x.astype(F32)
                for column in range(0, TILE, 8):
                    squares += jnp.square(wide[:, column : column + 8])
                weight = get(ring.norm_weight.at[stage, i], x.dtype, rows=1)
                x = scaled(x, weight, plus_one=self.norm.offset == 1)
            lefts.append(x)
        return lefts, squares

    def _own_x(self, worker: jax.Array, stage: Index, part: int) -> Ref:
        return self.ring.x.at[stage, part, pl.ds(worker * self.plan.height, self.plan.height)]

    def _top(self, step: jax.Array) -> jax.Array:
        """The weights' first row in a step."""
        return (self.split * self.steps + step) * self.plan.depth

    def _bands(self) -> list[tuple[Index, jax.Array]]:
        """For each band of the outputs in this strip: which output it is in, and its column.

        The outputs' bands are numbered in a row, and any that are left over lie beyond the last.
        """
        count, bands = self.plan.bands // (1 + self.swiglu), []
        widths = [ceil_div(out.shape[1], TILE) for out in self.operands.outs[:-1]]
        for band in (self.strip * count + i for i in range(count)):
            which: Index = 0
            own = band
            for i, start in enumerate(itertools.accumulate(widths), 1):
                which = lax.select(band >= start, jnp.int32(i), jnp.int32(which))
                own = lax.select(band >= start, band - start, own)
            bands.append((which, own * TILE))
        return bands

    def _weights(self, step: jax.Array) -> list[Source]:
        """With SwiGLU, each band of the gate is followed by the same band of the values."""
        weights, top = self.operands.weights, self._top(step)
        choices = [[weight] for weight in weights] if self.swiglu else [weights]
        return [
            Source(matrices, which, top, column, read_once=True)
            for which, column in self._bands()
            for matrices in choices
        ]
