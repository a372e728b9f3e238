"""Takes a band of 64 rows of a state through one prepared step.

Everything is transposed, with a column for each token, so that the state and what comes from it
are the operands that the tensor cores can take from registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.layouts import MMA
from pallas_kernels.mosaic.products.strip_products import begin_inner, begin_outer
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.strips import Place, Strip
from pallas_kernels.mosaic.tiles import TILE, peak
from pallas_kernels.prefill.problem import F16, STEP, Problem
from pallas_kernels.prefill.stage import DECAY, KEY, OUTPUT, PREDICTION, QUERY, VALUE, Stage

#: Scaled numbers are kept below the first of these. Their peak returns to the second when it passes
#: the first or the third.
HIGHEST, USUAL, LOWEST = 32.0, 4.0, 0.25
#: Values below this would soon lose bits, so the state is measured in case it has faded too.
FAINT = 2.0**-12
#: The state is also measured when its steps' peaks add up to this. No write adds more to the length
#: of a row than its value, so float16 has room until then. Small values count as HIGHEST, in case
#: the state has faded.
MOST_GROWTH = 32 * HIGHEST


class Size(NamedTuple):
    """What is known of a band's scaled numbers since they were measured."""

    #: Their peak then, or that of the values written since.
    top: jax.Array
    #: The sum of the steps' peaks.
    growth: jax.Array


#: Says whether a band's scale suits a step, and what its size is then.
Outlook = Callable[[], tuple[jax.Array, Size]]


class Band(NamedTuple):
    """Rows of a state, as a power of two times numbers of a size that suits float16."""

    tiles: list[jax.Array]
    scale: jax.Array
    inverse: jax.Array
    size: Size

    @classmethod
    def of(cls, tiles: list[jax.Array]) -> "Band":
        unknown = jnp.float32(jnp.inf)
        return cls(tiles, jnp.float32(1), jnp.float32(1), Size(unknown, unknown))

    @property
    def values(self) -> list[jax.Array]:
        return [x * self.scale for x in self.tiles]

    def outlook(self, problem: Problem, stage: Stage, worker: jax.Array) -> Outlook:
        """Starts the loads for what it returns."""
        largest, reach = stage.peaks[worker], _reach(problem, stage)

        def conclude() -> tuple[jax.Array, Size]:
            top = jnp.maximum(written := largest * self.inverse, self.size.top * reach)
            growth = self.size.growth + jnp.where(written < LOWEST, HIGHEST, written)
            suits = (top < HIGHEST) & ((top >= LOWEST) | (top == 0)) & (growth <= MOST_GROWTH)
            return suits & ((written >= FAINT) | (top == 0)), Size(top, growth)

        return conclude

    def ready_for(self, problem: Problem, stage: Stage, worker: jax.Array) -> "Band":
        """With the `size` of a step, measured and brought to the usual one if that is due."""

        def measure() -> Band:
            # The bounds keep the scaled state, and the ratio of any two scales, finite.
            state = peak(*self.tiles) * self.scale * jnp.maximum(_reach(problem, stage), 2.0**-60)
            top = jnp.maximum(stage.peaks[worker], state)
            scale, inverse = power_of_two(jnp.clip(top * (1 / USUAL), 2.0**-62, 2.0**62))
            tiles = [x * (self.scale * inverse) for x in self.tiles]
            return Band(tiles, scale, inverse, Size(top * inverse, jnp.float32(HIGHEST)))

        suits, size = self.outlook(problem, stage, worker)()
        return lax.cond(suits, lambda: self._replace(size=size), measure)


def _reach(problem: Problem, stage: Stage) -> jax.Array | float:
    """A state in bfloat16 cannot overflow, so only what the first token leaves of it counts."""
    return 1.0 if problem.key_dtype == F16 else stage.scales[DECAY, 0]


def advance(
    problem: Problem, band: Band, stage: Stage, place: Place, look: Callable[[], Outlook]
) -> tuple[jax.Array, Band]:
    """The band's values, and then its output, have their `place` in the stage.

    The next step waits for this one, so all that can be is done while the tensor cores are busy.
    That includes a `look` at the next step. Returns whether the band can go straight into that.
    """
    kda, rule, shape, scales = problem.heads.kda, problem.rule, (TILE, STEP), stage.by_token
    tiles = finish(band.tiles)  # Nothing runs, but the assembler must see that within its loop.
    # The loads come first, because the tensor cores will hold up any others.
    decay = stage.decay(problem)
    given = Strip(stage.values).get_band(place, problem.dtype)
    weights, key_weights = scales(VALUE), scales(KEY)
    factors: Any = None if kda else scales(QUERY)
    since: Any = scales(PREDICTION) if problem.keeps and not kda else None
    rounded = [narrow(x, problem.key_dtype) for x in tiles]
    first = tiles[0] * decay(0)  # The assembler puts this behind the first product, for free.
    probes = begin_inner((rounded, stage.probes))
    weights = compute_here(weights)

    conclude = look()
    values = widen(given, MMA.layout) * MMA.columns(weights * band.inverse, shape)
    tiles = [first, *(x * decay(i) for i, x in enumerate(tiles[1:], 1))]
    tiles, values = compute_here((tiles, values))

    predicted, *old = finish(probes)
    rest = narrow(values + predicted * MMA.columns(key_weights, shape), F16)
    added = begin_inner(([rest], stage.to_output))
    tiles = begin_outer([rest], stage.to_state, tiles)
    goes_on, size = conclude()
    [read], (mixed, *earlier) = compute_here(old), finish(added, running=1)
    output = mixed + (read if kda else read * MMA.columns(factors, shape))
    output *= band.scale * rule.query_scale(problem.heads.K)
    output = output if rule.l2norm else output * MMA.columns(scales(OUTPUT), shape)
    Strip(stage.values).put_band(place, output)
    if problem.keeps:
        predicted = earlier[0] + (predicted if kda else predicted * MMA.columns(since, shape))
        predicted = stage.at_true_length(problem, predicted)
        stage.keep(place, widen(given, MMA.layout) - predicted * band.scale)
    size = Size(*(jnp.where(goes_on, *pair) for pair in zip(size, band.size, strict=True)))
    return goes_on, band._replace(tiles=finish(tiles), size=size)
