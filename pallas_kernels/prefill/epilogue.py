"""The gated RMSNorm of a chunk's output.

A row spans all the bands of a head. A block of `fused` has them all, and norms them on their way
out. The output of `scan` is normed in place afterwards. Both start from the output as rounded for
`prefill`, so their bits are the same.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, gather
from pallas_kernels.mosaic.launch import Count, launch, unravel
from pallas_kernels.mosaic.layouts import F32, iota
from pallas_kernels.mosaic.products.tile_products import compute_here
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.windows import LINES, Window
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import Batch, Problem, Sequence
from pallas_kernels.prefill.scan import long_sequence, probe_count
from pallas_kernels.spec import Array, InPlace, NormGate

Tiles = list[jax.Array]


@dataclasses.dataclass
class Epilogue:
    """For one head of a sequence, whose bands are whole. Chunks go by their number in it."""

    problem: Problem
    gate: NormGate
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

    def in_place(self, i: jax.Array) -> None:
        outputs, gates = ([*map(_read, self.windows(x, i))] for x in (self.out, self.gate.z))
        weights = self.weights()
        compute_here(())  # Or loads would start only when they are needed.
        self.write(i, self.apply(outputs, gates, weights))


def norm_long(problem: Problem, batch: Batch, pool: Array, out: InPlace, shortest: int) -> None:
    """Norms what `scan` has written: the output of the sequences of at least `shortest` tokens."""
    # An SM has registers for two blocks.
    HV, blocks = problem.heads.HV, 2 * (1 if target.interpreting() else target.current().device.sms)

    def body(
        block: jax.Array, batch: Batch, pool: Ref, out: Ref, shortest: Count, probes: Count
    ) -> None:
        await_inputs()

        def take_turns(probe: jax.Array, first: jax.Array) -> jax.Array:
            sequence, served = long_sequence(batch, shortest, pool, probe, probes)
            count = sequence.chunks * HV * (sequence.live & served).astype(jnp.int32)
            turns = lax.div(count - first + blocks - 1, blocks)

            @pl.loop(0, turns)
            def _turn(turn: jax.Array) -> None:
                assert batch.gate
                # The end comes first, because it is still in the L2 cache.
                i, head = unravel(count - 1 - first - turn * blocks, (0, HV))
                Epilogue(problem, batch.gate, out, sequence, head).in_place(i)

            return first + turns * blocks - count

        lax.fori_loop(0, probes, take_turns, block)

    sizes = Live(shortest), Live(probe_count(problem, shortest))
    launch(body, batch, pool, out, *sizes, name="prefill_norm", blocks=blocks)


def _read(window: Window) -> jax.Array:
    """Rows past the last read that one: with no mask, all the loads are in flight together."""
    row, column = LINES.indices(SQUARE)
    place = [window.row + jnp.minimum(row, window.rows - 1), window.column + column]
    return gather(window.matrix, place, row >= 0, LINES.layout)


def _activate(z: jax.Array, activation: str) -> jax.Array:
    """Like `gates.activate`, without the work that 16 bits cannot show."""
    root = lax.rsqrt(1.0 + jnp.exp2(z * -LOG2_E))
    return root * root if activation == "sigmoid" else z * root * root
