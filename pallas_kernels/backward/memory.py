"""What a block has in shared memory of a value head's chunk of tokens.

Its matrices have a row for each token, and are float16 times powers of two. q and k are scaled to
a length of about `LENGTH`, which rounds nothing. What that lacks of their true length goes to the
factors of R, D and dO, so that the equations hold for the scaled vectors as they stand.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, pick, scatter, sync
from pallas_kernels.mosaic.layouts import I32, MMA, WARP, WARPS, floats, iota, load, per_thread
from pallas_kernels.mosaic.patterns import by_block
from pallas_kernels.mosaic.products.tensor_cores import fitting
from pallas_kernels.mosaic.squares import tokens
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, peak, tiles
from pallas_kernels.mosaic.warps import fill, own_of_four
from pallas_kernels.prefill.problem import F16, Problem
from pallas_kernels.prefill.stage import KEPT_LEVEL
from pallas_kernels.spec import Device

#: It leaves float16 room below for a key times its decay, and above for the product of two.
LENGTH = 16.0
#: The rows of `Memory.numbers`. Of q and of k, the factor that each lacks and the power of two
#: that scaled it, as one did dO. Then the factors that make dO, beta D and beta R of their tiles.
QUERY_LENGTH, KEY_LENGTH, QUERY_GAIN, KEY_GAIN, D_OUT_GAIN, READ, REMOVED, WRITTEN = range(8)
#: The decays have so many more.
OWN_NUMBERS = range(8, 11)
#: Of `Memory.states`, and of all that the two scans have kept.
FORWARD, BACKWARD = SCANS = range(2)
#: The most blocks of 16 channels that V has.
BLOCKS = 16
#: Of `Memory.shares`.
STATES, WRITES = range(2)
#: A power of two, and its inverse.
Scale = tuple[jax.Array, jax.Array]


class Memory(NamedTuple):
    #: q, and k.
    vectors: Ref
    #: One tile of S and the same one of P. Between their turns, they are for any work.
    states: Ref
    #: R, and D.
    writes: Ref
    #: The portable form has no room for it, and reads dO again for each use.
    d_out: Ref
    spare: Ref
    numbers: Ref
    #: For each warp, the scales of kept blocks over the largest of them.
    shares: Ref
    #: A row for each warp.
    column_sums: Ref
    peaks: Ref
    #: The words of each of the block's next jobs.
    jobs: Ref

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "Memory":
        counts = (2, problem.key_tiles), (2,), (2, problem.bands), (problem.bands,), ()
        shapes = (OWN_NUMBERS.stop, TILE), (2, 2, WARPS, BLOCKS), (WARPS, TILE), (WARPS,)
        matrices = (tiles(*x, dtype=F16) for x in counts)
        memory = cls(*(*matrices, *(floats(*x) for x in shapes), plgpu.SMEM((WARP, 8), I32)))
        return memory if device.has("wgmma") else memory._replace(d_out=None)

    @property
    def r(self) -> Ref:
        return self.writes.at[FORWARD]

    @property
    def d(self) -> Ref:
        return self.writes.at[BACKWARD]

    @property
    def q(self) -> Ref:
        return self.vectors.at[0]

    @property
    def k(self) -> Ref:
        return self.vectors.at[1]

    @property
    def work(self) -> list[Ref]:
        return [self.states.at[i] for i in SCANS]

    def largest(self, own: jax.Array) -> jax.Array:
        """From each warp's `peak`, that of the block. It includes a `sync`."""
        if interpreting():
            return own
        sync()
        fill(self.peaks.at[own_of_four()], own)
        sync()
        return functools.reduce(jnp.maximum, (self.peaks[warp] for warp in range(WARPS)))

    def set_numbers(self, row: Index, values: jax.Array) -> None:
        token = tokens()
        scatter(self.numbers, [row, token], values, token >= 0, MMA.per_row)

    def get_numbers(self, row: Index) -> jax.Array:
        """A thread may read those that it has set without a `sync`."""
        return load(self.numbers.at[row], MMA.per_row)

    def by_column(self, row: int) -> jax.Array:
        return MMA.load_columns(self.numbers.at[row], SQUARE)

    def shares_of(self, kind: int, scan: int, band: Index) -> jax.Array:
        return by_block(self.shares.at[kind, scan], band)

    def fit_pairs(self, states: Sequence[jax.Array]) -> Scale:
        """For the pairs' gradients. What the `states`' scales give cannot overflow in it."""

        def largest(*rows: int) -> jax.Array:
            halves = [first + iota(WARP) for first in range(0, TILE, WARP)]
            numbers = (pick(self.numbers, row, x, size=WARP) for row in rows for x in halves)
            return peak(*numbers, layout=per_thread(WARP))

        read, written, (state, gradient) = largest(READ, REMOVED), largest(WRITTEN), states
        pairs = read * written * (TILE * self.writes.shape[1] * (2 * KEPT_LEVEL) ** 2)
        others = jnp.maximum(read * state, (written + state) * gradient)
        return fitting(jnp.maximum(pairs, others * 2.0**-40), 2.0**14)
