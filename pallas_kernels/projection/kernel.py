"""For a few rows of `x` and several weights, in one launch:

    y = (x * (offset + norm_weight)) @ weight / sqrt(mean(x^2) + eps)
    out = y + residual, or silu(y_gate) * y_up + residual

With so few rows the time goes into reading the weights. They are cut into bands of 64 columns, and
a block owns a strip of a few bands, or several in turn, for up to 128 rows of `x`. One warpgroup,
the feeder, has the copy engine stream the strip and `x` through a ring. Each of the others, the
workers, takes its rows of `x` into registers, weights them, adds up their squares, and multiplies.
If there are too few strips to keep the memory busy, a cluster's blocks divide a strip's rows.

The kernel does not start before the one ahead of it has ended. Its blocks would crowd onto the SMs
that were free and share their paths to memory, and a prefetch delays that kernel by what it saves.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.cluster_sums import SHARE, Boxes, Exchange, Sums
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, await_inputs, commit_smem, sync
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, unravel, warpgroup
from pallas_kernels.mosaic.layouts import F32, MMA, Tile, full, load, swizzled
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.products.tile_products import begin_wide, finish
from pallas_kernels.mosaic.tile_copies import Source, fetch_tiles
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, put, scaled
from pallas_kernels.mosaic.windows import LINES, Window, part
from pallas_kernels.projection.plan import Plan, count_bands, plan_for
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
    strips = ceil_div(count_bands(weights), plan.bands * plan.turns)
    grid = strips, ceil_div(x.shape[0], plan.workers * plan.height), plan.splits
    blocks, warpgroups = math.prod(grid), plan.workers + 1
    filled = copies.Barriers(plan.stages, copies=1)
    drained = copies.Barriers(plan.stages, warpgroups=plan.workers)
    exchange = Exchange(plan.splits, plan.height, plan.bands)

    def body(block: jax.Array, operands: Operands, ring: Ring, boxes: Boxes | None) -> None:
        role, (first, panel, split) = warpgroup(warpgroups), unravel(block, grid)
        row = panel * (plan.workers * plan.height)

        def take_turns(job: Callable[[Strip], None], registers: int, action: Any) -> None:
            if plan.workers > 1:  # An equal share of the registers is too few for a worker.
                plgpu.set_max_registers(registers, action=action)
            await_inputs(starts_early=False)

            @pl.loop(0, plan.turns)
            def _turn(turn: jax.Array) -> None:
                place = turn * strips + first, turn, row, split
                job(Strip(plan, operands, ring, norm, swiglu, *place))

        def work(strip: Strip) -> None:
            rows = Rows(row + role * plan.height, plan.height, MMA, TILE)
            if boxes:
                start, size = exchange.own_rows()
                rows = Rows(rows.first + start, size, SHARE, exchange.share)
            residual, sums = strip.read_residual(rows), strip.multiply(role)
            sums = exchange.add_up(sums, boxes) if boxes else sums
            strip.write(strip.outputs(sums, residual, rows.tile), rows, role)

        filled.initialize(ring.filled)
        drained.initialize(ring.drained)
        if boxes:
            exchange.open(boxes)
        pl.when(role == plan.workers)(lambda: take_turns(Strip.feed, 40, "decrease"))
        pl.when(role < plan.workers)(lambda: take_turns(work, 232, "increase"))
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
    boxes = exchange.scratch(blocks) if plan.splits > 1 else None
    buffers = Operands(x, [*weights], norm_weight, residual, outs), ring, boxes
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


class Strip(NamedTuple):
    """What a block does in one turn."""

    plan: Plan
    operands: Operands
    ring: Ring
    norm: InputNorm
    swiglu: bool
    number: jax.Array
    turn: jax.Array
    #: The block's first row of `x`, and its place in its cluster.
    row: jax.Array
    split: jax.Array

    @property
    def steps(self) -> int:
        return ceil_div(self.operands.x.shape[1], self.plan.splits * self.plan.depth)

    def feed(self) -> None:
        (x, weights, norm_weight, *_), plan, ring = self.operands, self.plan, self.ring
        # With SwiGLU, each band of the gate is followed by the same band of the values.
        choices = [[weight] for weight in weights] if self.swiglu else [weights]
        bands = [(matrices, *band) for band in self._bands() for matrices in choices]

        @pl.loop(0, self.steps)
        def _step(step: jax.Array) -> None:
            (passed, stage), pairs = self._place(step), []
            top = (self.split * self.steps + step) * plan.depth
            for i in range(plan.depth // TILE):
                pairs.append((Source([x], 0, self.row, top + i * TILE), ring.x.at[stage, i]))
                if ring.norm_weight is not None:
                    source = Source([norm_weight], 0, 0, top + i * TILE)
                    pairs.append((source, ring.norm_weight.at[stage, i]))
            for i, (matrices, which, column) in enumerate(bands):
                pairs.append((Source(matrices, which, top, column), ring.weights.at[stage, i]))
            pl.when(passed > 0)(lambda: copies.wait(ring.drained.at[stage], passed - 1))
            fetch_tiles(pairs, ring.filled.at[stage])

    def read_residual(self, rows: Rows) -> list[jax.Array]:
        if (residual := self.operands.residual) is None:
            return []
        windows = (rows.window(residual, column) for _, column in self._bands())
        return [window.read(rows.tile, (rows.height, TILE)) for window in windows]

    def multiply(self, worker: jax.Array) -> Sums:
        """The products, and with a norm the sum of the squares in each row of `x`."""

        def add(step: Index, carry: Any, is_last: bool = False) -> Any:
            """The next stage's `x` is prepared while the tensor cores multiply this one's."""
            tiles, lefts, squares = carry
            tiles = begin_wide(lefts, self.ring.weights.at[self._place(step)[1]], tiles)
            if is_last:  # `write` releases this stage.
                return finish(tiles), lefts, squares
            lefts, squares = self._take_x(worker, step + 1, squares)
            tiles = finish(tiles)
            self._release(step)
            return tiles, lefts, squares

        squares = None if self.ring.norm_weight is None else full((TILE, 8), 0, MMA.layout)
        zeros = [full(SQUARE, 0, MMA.layout)] * self.plan.bands
        carry, pairs = (zeros, *self._take_x(worker, 0, squares)), (self.steps - 1) // 2
        # In pairs, because each `x` needs registers that the running product does not read.
        carry = lax.fori_loop(0, pairs, lambda i, old: add(2 * i + 1, add(2 * i, old)), carry)
        for step in range(2 * pairs, self.steps):
            carry = add(step, carry, is_last=step == self.steps - 1)
        tiles, _, squares = carry
        return Sums(tiles, None if squares is None else squares.sum(axis=1))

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

    def write(self, tiles: list[jax.Array], rows: Rows, worker: jax.Array) -> None:
        """Whole lines are stored faster, so full tiles pass through the last stage's `x`."""
        through_ring, last = self.plan.height == TILE and self.plan.splits == 1, self.steps - 1

        def write(out: Ref, column: jax.Array, y: jax.Array) -> None:
            rows.window(out, column).write(y, LINES if through_ring else rows.tile)

        for (which, column), y in zip(self._bands(), tiles, strict=True):
            if through_ring:
                put(smem := self._own_x(worker, last, 0), y)
                sync()
                y = load(smem, LINES.layout, y.dtype)
                commit_smem()  # The next tile, or the copy engine, overwrites what was just read.
            for i, out in enumerate(self.operands.outs):
                pl.when(which == i)(functools.partial(write, out, column, y))
        self._release(last)

    def _take_x(
        self, worker: jax.Array, step: Index, squares: jax.Array | None
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Waits for a stage. Returns its `x` times the norm's weight, and adds to `squares`."""
        (passed, stage), ring, lefts = self._place(step), self.ring, []
        copies.wait(ring.filled.at[stage], passed)
        for i in range(self.plan.depth // TILE):
            x = get(self._own_x(worker, step, i), ring.x.dtype, rows=self.plan.height)
            if squares is not None and ring.norm_weight is not None:
                wide = x.astype(F32)
                for column in range(0, TILE, 8):
                    squares += jnp.square(wide[:, column : column + 8])
                weight = get(ring.norm_weight.at[stage, i], x.dtype, rows=1)
                x = scaled(x, weight, plus_one=self.norm.offset == 1)
            lefts.append(x)
        return lefts, squares

    def _own_x(self, worker: jax.Array, step: Index, nth: int) -> Ref:
        rows = pl.ds(worker * self.plan.height, self.plan.height)
        return self.ring.x.at[self._place(step)[1], nth, rows]

    def _release(self, step: Index) -> None:
        """Lets the feeder fill a step's stage again, if it has more to fetch."""
        plan, (_, stage) = self.plan, self._place(step)
        is_needed = self.turn * self.steps + step + plan.stages < plan.turns * self.steps
        pl.when(is_needed)(lambda: copies.arrive(self.ring.drained.at[stage]))

    def _place(self, step: Index) -> list[jax.Array]:
        """How often the ring has gone round before a step, and the step's stage."""
        return unravel(self.turn * self.steps + step, (-1, self.plan.stages))

    def _bands(self) -> list[tuple[jax.Array, jax.Array]]:
        """For each of the strip's bands of the outputs: which output it is in, and its column.

        The outputs' bands are numbered in a row, and any that are left over lie beyond the last.
        """
        count, bands = self.plan.bands // (2 if self.swiglu else 1), []
        widths = [count_bands([out]) for out in self.operands.outs[:-1]]
        for band in (self.number * count + i for i in range(count)):
            which, own = jnp.int32(0), band
            for start in itertools.accumulate(widths):
                which = lax.select(band >= start, which + 1, which)
                own = lax.select(band >= start, band - start, own)
            bands.append((which, own * TILE))
        return bands
