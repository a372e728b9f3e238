"""How a block streams strips of weights past its rows of `x`.

One warpgroup, the feeder, has the copy engine fill a ring with the strip and `x`. Each of the
others, the workers, takes its rows of `x` into registers, weights them for any norm, adds up their
squares, and multiplies. A block takes several strips in turn, and the ring runs on between them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.cluster_sums import Sums
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, await_inputs, ptx_function
from pallas_kernels.mosaic.launch import ceil_div, unravel, warpgroup
from pallas_kernels.mosaic.layouts import MMA, THREADS, full, swizzled
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tile_copies import Source, fetch_tiles
from pallas_kernels.mosaic.tiles import TILE, get, scaled
from pallas_kernels.projection.plan import Plan

#: Gets the first input of a stage, and its stacks of weights. Gives what fills each of their tiles.
Fill = Callable[[jax.Array, list[Ref]], list[tuple[Source, Ref]]]
#: Starts adding tiles of `x`, times a stage's stacks of weights, to the sums.
Product = Callable[[list[jax.Array], list[Ref], list[jax.Array]], list[jax.Array]]
#: The first of two hardware barriers that Mosaic does not use.
_BATON = 8


class Stages(NamedTuple):
    x: Ref
    weights: list[Ref]
    norm_weight: Ref | None

    @classmethod
    def scratch(
        cls, plan: Plan, dtype: DTypeLike, weights: list[tuple[int, int, int]], has_norm: bool
    ) -> "Stages":
        """Each of `weights` is the shape of a stack of tiles."""

        def stack(*shape: int) -> Any:
            return swizzled((plan.stages, *shape), dtype)

        x = stack(plan.depth // TILE, plan.workers * plan.height, TILE)
        norm_weight = stack(plan.depth // TILE, 8, TILE) if has_norm else None
        return cls(x, [stack(*shape) for shape in weights], norm_weight)


class Signals(NamedTuple):
    filled: Any
    drained: Any

    @classmethod
    def of(cls, plan: Plan) -> "Signals":
        filled = copies.Barriers(plan.stages, copies=1)
        return cls(filled, copies.Barriers(plan.stages, warpgroups=plan.workers))

    def scratch(self) -> "Signals":
        return Signals(*(x.scratch() for x in self))


class Ring(NamedTuple):
    plan: Plan
    #: The columns of `x`.
    inputs: int
    stages: Stages
    signals: Signals
    turn: Any = None

    @property
    def steps(self) -> int:
        """Those of one turn."""
        return ceil_div(self.inputs, self.plan.splits * self.plan.depth)

    def run(
        self, feed: Callable[["Ring"], None], work: Callable[["Ring", jax.Array], None]
    ) -> None:
        """Gives each warpgroup its job for every turn. `work` also gets the worker's number."""
        plan, role = self.plan, warpgroup(self.plan.workers + 1)
        for kind, barriers in zip(Signals.of(plan), self.signals, strict=True):
            kind.initialize(barriers)

        def start(registers: int, action: Any) -> None:
            if plan.workers > 1:  # An equal share of the registers is too few for a worker.
                plgpu.set_max_registers(registers, action=action)
            await_inputs(starts_early=False)

        @pl.when(role == plan.workers)
        def _feeder() -> None:
            start(40, "decrease")
            pl.loop(0, plan.turns)(lambda turn: feed(self._replace(turn=turn)))

        @pl.when(role < plan.workers)
        def _worker() -> None:
            start(232, "increase")
            pl.when(role == 1)(lambda: self._pass_baton(role))
            pl.loop(0, plan.turns)(lambda turn: work(self._replace(turn=turn), role))
            pl.when(role == 0)(lambda: self._take_baton(role))

    def feed(self, x: Ref, norm_weight: Ref | None, row: Index, split: Index, fill: Fill) -> None:
        """From the block's first `row` of `x` on, and for its `split` of the inputs."""

        @pl.loop(0, self.steps)
        def _step(step: jax.Array) -> None:
            (passed, stage), pairs = self._place(step), []
            top = (split * self.steps + step) * self.plan.depth
            for i in range(self.plan.depth // TILE):
                pairs.append((Source([x], 0, row, top + i * TILE), self.stages.x.at[stage, i]))
                if self.stages.norm_weight is not None:
                    source = Source([norm_weight], 0, 0, top + i * TILE)
                    pairs.append((source, self.stages.norm_weight.at[stage, i]))
            pairs += fill(top, self._weights(step))
            pl.when(passed > 0)(lambda: copies.wait(self.signals.drained.at[stage], passed - 1))
            fetch_tiles(pairs, self.signals.filled.at[stage])

    def multiply(self, worker: jax.Array, product: Product, plus_one: bool = False) -> Sums:
        """The products, and with a norm the sum of the squares in each row of `x`.

        The caller must `release` the last step, and until then may use its `own_x`.
        """

        def add(step: Index, carry: Any, is_last: bool = False) -> Any:
            """The next stage's `x` is prepared while the tensor cores multiply this one's."""
            tiles, lefts, squares = carry
            self._take_baton(worker)
            tiles = product(lefts, self._weights(step), tiles)
            self._pass_baton(worker)
            if is_last:
                return finish(tiles), lefts, squares
            lefts, squares = self._take_x(worker, step + 1, squares, plus_one)
            tiles = finish(tiles)
            self.release(step)
            return tiles, lefts, squares

        squares = None if self.stages.norm_weight is None else full((TILE, 8), 0, MMA.layout)
        widths = [TILE] * self.plan.bands + [self.plan.sliver] * (2 if self.plan.sliver else 0)
        zeros = [full((TILE, width), 0, MMA.layout) for width in widths]
        carry, pairs = (zeros, *self._take_x(worker, 0, squares, plus_one)), (self.steps - 1) // 2
        # In pairs, because each `x` needs registers that the running product does not read.
        carry = lax.fori_loop(0, pairs, lambda i, old: add(2 * i + 1, add(2 * i, old)), carry)
        for step in range(2 * pairs, self.steps):
            carry = add(step, carry, is_last=step == self.steps - 1)
        tiles, _, squares = carry
        return Sums(tiles, None if squares is None else squares.sum(axis=1))

    def own_x(self, worker: jax.Array, step: Index, nth: int = 0) -> Ref:
        rows = pl.ds(worker * self.plan.height, self.plan.height)
        return self.stages.x.at[self._place(step)[1], nth, rows]

    def release(self, step: Index) -> None:
        """Lets the feeder fill a step's stage again, if it has more to fetch."""
        plan, (_, stage) = self.plan, self._place(step)
        is_needed = self.turn * self.steps + step + plan.stages < plan.turns * self.steps
        pl.when(is_needed)(lambda: copies.arrive(self.signals.drained.at[stage]))

    def _take_x(
        self, worker: jax.Array, step: Index, squares: jax.Array | None, plus_one: bool
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Waits for a stage. Returns its `x` times the norm's weight, and adds to `squares`."""
        (passed, stage), stages, lefts = self._place(step), self.stages, []
        copies.wait(self.signals.filled.at[stage], passed)
        for i in range(self.plan.depth // TILE):
            x = get(self.own_x(worker, step, i), stages.x.dtype, rows=self.plan.height)
            if squares is not None and stages.norm_weight is not None:
                wide = widen(x, MMA.layout)
                for column in range(0, TILE, 8):
                    squares += jnp.square(wide[:, column : column + 8])
                x = scaled(x, get(stages.norm_weight.at[stage, i], x.dtype, rows=1), plus_one)
            lefts.append(x)
        # The assembler would put this work after the wait for the running product.
        return lefts, None if squares is None else compute_here(squares)

    def _take_baton(self, worker: jax.Array) -> None:
        """Two workers start their products by turns. In step, both would prepare `x` at once."""
        self._meet("sync", worker)

    def _pass_baton(self, worker: jax.Array) -> None:
        self._meet("arrive", 1 - worker)

    def _meet(self, way: str, taker: jax.Array) -> None:
        if self.plan.workers > 1 and not interpreting():
            ptx_function(f"bar.{way} $0, {2 * THREADS};", "r,~{memory}", SCALAR)(_BATON + taker)

    def _weights(self, step: Index) -> list[Ref]:
        return [x.at[self._place(step)[1]] for x in self.stages.weights]

    def _place(self, step: Index) -> list[jax.Array]:
        """How often the ring has gone round before a step, and the step's stage."""
        return unravel(self.turn * self.steps + step, (-1, self.plan.stages))
