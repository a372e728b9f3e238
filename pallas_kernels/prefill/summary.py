"""Finds the affine map S -> S M + B that a run of steps makes of any state.

It takes the steps last first. A step keeps S (D + K^T W) of a state and adds V^T W, where D is its
decay, W its mixer, and K and V have their factors. So if M is the map of the steps after it,

    Y = W M,    M' = D M + K^T Y,    B' = B + V^T Y.

B is then a plain sum, which is never read or decayed. That halves the work of taking a zero state
and the identity forward. Both are kept transposed, so that a warpgroup needs only its own rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.layouts import BF16, MMA, full
from pallas_kernels.mosaic.products.strip_products import begin_inner, begin_outer
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two, split
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, peak
from pallas_kernels.prefill import exact
from pallas_kernels.prefill.problem import F16, STEP, Problem, Span
from pallas_kernels.prefill.stage import DECAY, KEY, SUMMARIZED_BANDS, VALUE, Stage
from pallas_kernels.prefill.worker import Steps

#: M never grows in a usual step. Its peak returns to the first once it has decayed to the second.
USUAL, LOWEST = 16.0, 2.0**-4
#: Writes wear it down too, so it is also measured once in so many steps.
MEASURED_STEPS = 32


class Summary(NamedTuple):
    """A band of the rows of M^T, and the same rows of B^T, for the values of one job."""

    #: M is a power of two, the `scale`, times these numbers. Their peak is about `top` at most.
    tiles: list[jax.Array]
    offsets: list[jax.Array]
    scale: jax.Array
    top: jax.Array

    @property
    def linear(self) -> list[jax.Array]:
        return [x * self.scale for x in self.tiles]

    @classmethod
    def of(cls, steps: Steps, band: jax.Array) -> "Summary":
        ring, problem = steps.ring, steps.ring.problem
        rows, columns = MMA.indices(SQUARE)
        firsts = range(0, problem.key_width, TILE)
        rows += compute_here(band * TILE)  # Or the identity would be made once, and spilled.
        eye = [jnp.where(rows == columns + first, 1.0, 0.0) for first in firsts]
        zeros = [full(SQUARE, 0, MMA.layout) for _ in range(SUMMARIZED_BANDS)]

        def take(n: jax.Array, summary: Summary) -> Summary:
            stage = ring.stage(n)

            def usually() -> Summary:
                return summary._measured(n)._advance(problem, stage)

            def exactly() -> Summary:
                return summary._advance_exactly(ring.span(ring.plan(n)), stage)

            strained = exact.is_strained(stage) if problem.may_reflect else None
            after = usually() if strained is None else lax.cond(strained, exactly, usually)
            ring.arrive(ring.memory.drained, n)
            ring.wait(ring.memory.filled, n + 1)
            return after

        end = steps.first + steps.job.steps
        return lax.fori_loop(
            steps.first, end, take, cls(eye, zeros, jnp.float32(1), jnp.float32(0))
        )

    def _measured(self, n: jax.Array) -> "Summary":
        """Once its scale has fallen to zero, nothing more reaches B, and M may underflow."""

        def measure() -> tuple[list[jax.Array], jax.Array, jax.Array]:
            ratio, inverse = power_of_two(jnp.maximum(peak(*self.tiles) * (1 / USUAL), 2.0**-100))
            return [x * inverse for x in self.tiles], self.scale * ratio, jnp.float32(USUAL)

        due = ((self.top < LOWEST) | (n & (MEASURED_STEPS - 1) == 0)) & (self.scale > 0)
        tiles, scale, top = lax.cond(due, measure, lambda: (self.tiles, self.scale, self.top))
        return Summary(tiles, self.offsets, scale, top)

    def _advance(self, problem: Problem, stage: Stage) -> "Summary":
        count, shape = problem.key_tiles, (TILE, STEP)
        both = finish([*self.tiles, *self.offsets])  # As in `advance`, for the assembler.
        tiles, offsets = both[:count], both[count:]
        decay, slowest = stage.decay(problem), stage.scales[DECAY, STEP - 1]
        key_weights, weights = map(stage.by_token, (KEY, VALUE))
        rounded = [narrow(x, F16) for x in tiles]
        first = compute_here(tiles[0] * decay(0))
        begun = begin_inner((rounded, stage.to_state))
        compute_here(())
        tiles = compute_here([first, *(x * decay(i) for i, x in enumerate(tiles[1:], 1))])

        [mixed] = finish(begun)
        removed = narrow(mixed * MMA.columns(key_weights, shape), F16)
        terms = split(mixed * MMA.columns(weights * self.scale, shape), 2)
        removed, terms = compute_here((removed, terms))
        tiles = begin_outer([removed], stage.probes, tiles)
        both = finish([*tiles, *_add_values(terms, stage, offsets)])
        return Summary(both[:count], both[count:], self.scale, self.top * slowest)

    def _advance_exactly(self, span: Span, stage: Stage) -> "Summary":
        tiles, mixed = exact.summarize(span, self.linear)
        offsets = _add_values(compute_here(split(mixed, 3, BF16)), stage, self.offsets)
        return Summary(tiles, finish(offsets), jnp.float32(1), jnp.float32(0))


def _add_values(terms: list[jax.Array], stage: Stage, offsets: list[jax.Array]) -> list[jax.Array]:
    """Starts adding Y^T V. bfloat16 terms have the range for any decay and any values."""
    pairs = [(x, stage.values) for x in reversed(terms)]
    pairs = pairs if stage.remainders is None else [(terms[0], stage.remainders), *pairs]
    return functools.reduce(lambda sums, x: begin_outer([x[0]], x[1], sums), pairs, offsets)
