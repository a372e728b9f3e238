"""The gated RMSNorm of a chunk's output, while that is still in shared memory or the L2 cache.

A row spans all the bands of a head. So whichever warpgroup learns that they are all done takes the
whole chunk, as rounded for `prefill`, and the bits are the same wherever that happens.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import progress
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import gather, prefetch_at
from pallas_kernels.mosaic.layouts import F32, THREADS, iota, per_thread
from pallas_kernels.mosaic.tile_products import now
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.windows import LINES, Window
from pallas_kernels.prefill.feeder import Run
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import Problem, Sequence
from pallas_kernels.spec import Gate

PREFETCH = True


@dataclasses.dataclass
class Epilogue:
    """For one head of a sequence, whose bands are whole. Chunks go by their number in it."""

    problem: Problem
    gate: Gate
    out: Ref
    sequence: Sequence
    head: jax.Array

    def prefetch(self, i: jax.Array) -> None:
        """Starts moving z into the L2 cache."""
        if not PREFETCH:
            return
        (first, count), thread = self.sequence.chunk(i), iota(THREADS)
        token = first + jnp.minimum(thread >> 1, count - 1)
        channel = (thread & 1) * (self.problem.heads.V - 1)
        prefetch_at(self.gate.z, [token, self.head, channel], per_thread())

    def start(self, i: jax.Array) -> Callable[[list[jax.Array]], None]:
        """Starts the loads. The function that it returns norms and writes a tile for each band."""
        norm, V = self.problem.norm, self.problem.heads.V
        assert norm
        gates = self._read(i, lambda token, channel: (self.gate.z, [token, self.head, channel]))
        channels = [first + iota(TILE, LINES.per_column) for first in range(0, V, TILE)]
        weights = [
            gather(self.gate.norm_weight, [0, x], x >= 0, LINES.per_column) for x in channels
        ]

        def write(tiles: list[jax.Array]) -> None:
            (first, count), values = self.sequence.chunk(i), [x.astype(F32) for x in tiles]
            squares = sum(jnp.sum(x * x, axis=1) for x in values)
            scale = LINES.rows(lax.rsqrt(squares * (1 / V) + norm.eps), SQUARE)
            for band, (x, z, weight) in enumerate(zip(values, gates, weights, strict=True)):
                y = x * scale * LINES.columns(weight.astype(F32), SQUARE)
                y *= _activate(z.astype(F32), norm.activation)
                Window(self.out, first, self.head * V + band * TILE, count).write(y)

        return write

    def follow(self, run: Run, first: jax.Array, step: int, counters: Ref) -> None:
        """Norms in place every `step`th chunk of `run` from its `first`, as other blocks write it.

        Each of the `counters` has the chunks that one band has written.
        """
        end, column = run.begin + run.length, self.head * self.problem.heads.V

        def chunk(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            i, written = carry
            pl.when(i + step < end)(lambda: self.prefetch(i + step))
            written = lax.cond(i < written, lambda: written, lambda: progress.passed(counters, i))
            write = self.start(i)
            tiles = self._read(i, lambda token, channel: (self.out, [token, column + channel]))
            now(())  # Or some loads would start only when they are needed.
            write(tiles)
            return i + step, written

        lax.while_loop(lambda carry: carry[0] < end, chunk, (run.begin + first, jnp.int32(0)))

    def _read(
        self, i: jax.Array, place: Callable[[jax.Array, jax.Array], tuple[Ref, list[jax.Array]]]
    ) -> list[jax.Array]:
        """Rows past the last read that one: with no mask, all the loads are in flight together."""
        (first, count), (row, column) = self.sequence.chunk(i), LINES.indices(SQUARE)
        token = first + jnp.minimum(row, count - 1)
        channels = (column + x for x in range(0, self.problem.heads.V, TILE))
        return [gather(*place(token, x), row >= 0, LINES.layout) for x in channels]


def _activate(z: jax.Array, activation: str) -> jax.Array:
    """Like `gates.activate`, without the work that 16 bits cannot show."""
    root = lax.rsqrt(1.0 + jnp.exp2(z * -LOG2_E))
    return root * root if activation == "sigmoid" else z * root * root
