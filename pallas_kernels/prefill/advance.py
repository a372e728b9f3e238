"""Takes a band of 64 rows of a state through one prepared chunk.

Everything is transposed, with a column for each token, so that the state and what comes from it
are the operands that the tensor cores can take from registers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import F32, MMA, load
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two
from pallas_kernels.mosaic.products.tile_products import Product, begin, compute_here, finish, gram
from pallas_kernels.mosaic.tiles import SQUARE, get, peak
from pallas_kernels.prefill.problem import DECAY, F16, KEY, OUTPUT, QUERY, VALUE, Chunk, Problem

#: Scaled numbers are kept below the first of these, which leaves float16 room for all that a chunk
#: can add. Their peak returns to the second when it passes the first or the third.
HIGHEST, USUAL, LOWEST = 256.0, 32.0, 2.0


class Band(NamedTuple):
    """Rows of a state, as a power of two times numbers of a size that suits float16."""

    tiles: list[jax.Array]
    scale: jax.Array
    inverse: jax.Array

    @classmethod
    def of(cls, problem: Problem, tiles: list[jax.Array]) -> "Band":
        band = cls(tiles, jnp.float32(1), jnp.float32(1))
        return band.rescaled(peak(*tiles))[0] if problem.key_dtype == F16 else band

    @property
    def values(self) -> list[jax.Array]:
        return [x * self.scale for x in self.tiles]

    def rescaled(self, top: jax.Array, *others: jax.Array) -> tuple["Band", list[jax.Array]]:
        """With `top` brought to its usual size, and `others` that were on the same scale."""
        # The bounds keep the ratio of any two scales finite.
        scale, inverse = power_of_two(jnp.clip(top * self.scale * (1 / USUAL), 2.0**-62, 2.0**62))
        tiles, rest = ([x * (self.scale * inverse) for x in xs] for xs in (self.tiles, others))
        return Band(tiles, scale, inverse), rest


def advance(
    problem: Problem,
    band: Band,
    chunk: Chunk,
    v: Ref,
    on_free: Callable[[], None],
    on_output: Callable[[jax.Array], None],
) -> Band:
    """Without `chunk.q` there is no output.

    `on_free` runs once this warp has read `v`. `on_output` gets the output [rows, tokens], while
    the tensor cores are busy.
    """
    kda, rule, count = problem.heads.kda, problem.rule, problem.key_tiles

    def scales(i: int) -> jax.Array:
        return MMA.load_columns(chunk.scales.at[i], SQUARE)

    # The loads come first, because the tensor cores will hold up any others.
    values = get(v, problem.dtype, transposed=True)
    on_free()
    weights = load(chunk.scales.at[VALUE], MMA.per_column)
    rounded = [narrow(x, problem.key_dtype) for x in band.tiles]
    decays = [scales(DECAY + i) if kda else chunk.scales[DECAY, 0] for i in range(count)]
    band = band._replace(tiles=[x * y for x, y in zip(band.tiles, decays, strict=True)])
    stacks = [chunk.k] if chunk.q is None else [chunk.k, chunk.q]
    probes = [begin(gram(rounded, [ref.at[i] for i in range(count)])) for ref in stacks]
    weights = compute_here(weights)

    values = values.astype(F32) * MMA.columns(weights * band.inverse, SQUARE)
    top = peak(*rounded) if problem.key_dtype == F16 else 0.0
    values, weights = compute_here((values, load(chunk.scales.at[KEY], MMA.per_column)))

    [predicted] = finish(probes[:1], running=len(probes) - 1)
    rest = values + predicted * MMA.columns(weights, SQUARE)
    top = jnp.maximum(top, peak(rest))
    rest, factor = compute_here(
        (rest, None if kda else load(chunk.scales.at[QUERY], MMA.per_column))
    )
    old = [x if factor is None else x * MMA.columns(factor, SQUARE) for x in finish(probes[1:])]
    band, (rest, *old) = lax.cond(
        (top >= HIGHEST) | ((top < LOWEST) & (top > 0)),
        lambda: band.rescaled(top, rest, *old),
        lambda: (band, [rest, *old]),
    )

    rest = narrow(rest, F16)
    outputs = [begin([Product(rest, chunk.mixers.at[count])], x) for x in old]
    tiles = [begin([Product(rest, chunk.mixers.at[i])], x) for i, x in enumerate(band.tiles)]
    for output in finish(outputs, running=count):
        output *= band.scale * rule.query_scale(problem.heads.K)
        on_output(output if rule.l2norm else output * scales(OUTPUT))
    return band._replace(tiles=finish(tiles))
