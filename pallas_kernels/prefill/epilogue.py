"""The gated RMSNorm of a chunk's output, while that is still in shared memory or the L2 cache.

A row spans all the bands of a head. So whichever warpgroup learns that they are all done takes the
whole chunk, as rounded for `prefill`, and the bits are the same wherever that happens.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import progress
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import gather
from pallas_kernels.mosaic.layouts import F32, iota
from pallas_kernels.mosaic.tile_products import now
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.windows import LINES, Window
from pallas_kernels.prefill.feeder import Run
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import Problem, Sequence
from pallas_kernels.spec import Gate

Tiles = list[jax.Array]
PREFETCH = True


@dataclasses.dataclass
class Epilogue:
    """For one head of a sequence, whose bands are whole. Chunks go by their number in it."""

    problem: Problem
    gate: Gate
    out: Ref
    sequence: Sequence
    head: jax.Array

    def windows(self, matrix: Ref, i: jax.Array) -> list[Window]:
        """Of z or of the output, one for each band."""
        (first, count), V = self.sequence.chunk(i), self.problem.heads.V
        return [Window(matrix, first, self.head * V + x, count) for x in range(0, V, TILE)]

    def weights(self) -> Tiles:
        layout, starts = LINES.per_column, range(0, self.problem.heads.V, TILE)
        channels = (first + iota(TILE, layout) for first in starts)
        return [gather(self.gate.norm_weight, [0, x], x >= 0, layout).astype(F32) for x in channels]

    def apply(self, outputs: Tiles, gates: Tiles, weights: Tiles) -> Tiles:
        norm, values = self.problem.norm, [x.astype(F32) for x in outputs]
        assert norm
        squares = sum(jnp.sum(x * x, axis=1) for x in values)
        scale = LINES.rows(lax.rsqrt(squares * (1 / self.problem.heads.V) + norm.eps), SQUARE)
        normed = (
            x * scale * LINES.columns(w, SQUARE) for x, w in zip(values, weights, strict=True)
        )
        return [
            (x * _activate(z.astype(F32), norm.activation)).astype(self.problem.dtype)
            for x, z in zip(normed, gates, strict=True)
        ]

    def write(self, i: jax.Array, normed: Tiles) -> None:
        for window, tile in zip(self.windows(self.out, i), normed, strict=True):
            window.write(tile)

    def follow(self, run: Run, first: jax.Array, step: int, counters: Ref) -> None:
        """Norms in place every `step`th chunk of `run` from its `first`, as other blocks write it.

        Each of the `counters` has the chunks that one band has written.
        """
        end = run.begin + run.length

        def prefetch(i: jax.Array) -> None:
            self.windows(self.gate.z, i)[0]._replace(columns=self.problem.heads.V).prefetch()

        def chunk(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            i, written = carry
            pl.when(PREFETCH and i + step < end)(lambda: prefetch(i + step))
            written = lax.cond(i < written, lambda: written, lambda: progress.passed(counters, i))
            outputs, gates = ([*map(_read, self.windows(x, i))] for x in (self.out, self.gate.z))
            # Or loads would start only when they are needed, and the work would need a stack.
            self.write(i, now(self.apply(*now((outputs, gates, self.weights())))))
            return i + step, written

        lax.while_loop(lambda carry: carry[0] < end, chunk, (run.begin + first, jnp.int32(0)))


def _read(window: Window) -> jax.Array:
    """Rows past the last read that one: with no mask, all the loads are in flight together."""
    row, column = LINES.indices(SQUARE)
    place = [window.row + jnp.minimum(row, window.rows - 1), window.column + column]
    return gather(window.matrix, place, row >= 0, LINES.layout)


def _activate(z: jax.Array, activation: str) -> jax.Array:
    """Like `gates.activate`, without the work that 16 bits cannot show."""
    root = lax.rsqrt(1.0 + jnp.exp2(z * -LOG2_E))
    return root * root if activation == "sigmoid" else z * root * root
