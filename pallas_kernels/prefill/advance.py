"""Takes a band of 64 rows of a state through one prepared chunk.

Everything is transposed, with a column for each token, so that the state and what comes from it
are the operands that the tensor cores can take from registers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import MMA
from pallas_kernels.mosaic.tensor_cores import narrow, power_of_two
from pallas_kernels.mosaic.tile_products import Product, begin, finish, gram
from pallas_kernels.mosaic.tiles import SQUARE, get
from pallas_kernels.prefill.problem import DECAY, F16, KEY, OUTPUT, QUERY, VALUE, Chunk, Problem

#: A row's largest element is scaled to between this and twice this. That leaves float16 room for
#: all that a chunk can add to it.
PEAK = 64.0


class Band(NamedTuple):
    """Rows of a state, each as a power of two times numbers that fit float16."""

    tiles: list[jax.Array]
    scale: jax.Array

    @classmethod
    def of(cls, tiles: list[jax.Array]) -> "Band":
        scale, inverse = _scale_for(_peaks(tiles))
        return cls([x * MMA.rows(inverse, SQUARE) for x in tiles], scale)

    @property
    def values(self) -> list[jax.Array]:
        return [x * MMA.rows(self.scale, SQUARE) for x in self.tiles]


def advance(
    problem: Problem,
    band: Band,
    chunk: Chunk,
    v: Ref,
    on_free: Callable[[], None],
    on_output: Callable[[jax.Array], None],
) -> Band:
    """Without `chunk.q` there is no output.

    While the tensor cores are busy, `on_free` runs once this warp has read `v`, and `on_output`
    gets the output [rows, tokens].
    """
    kda, rule, count = problem.heads.kda, problem.rule, problem.key_tiles

    def scales(i: int) -> jax.Array:
        return MMA.load_columns(chunk.scales.at[i], SQUARE)

    rounded = [narrow(x, problem.key_dtype) for x in band.tiles]
    stacks = [chunk.k] if chunk.q is None else [chunk.k, chunk.q]
    probes = [begin(gram(rounded, [ref.at[i] for i in range(count)])) for ref in stacks]

    values = get(v, transposed=True) * scales(VALUE)
    on_free()
    scale, inverse = _scale_for(jnp.maximum(_peaks(band.tiles) * band.scale, _peaks([values])))
    values, ratio = values * MMA.rows(inverse, SQUARE), band.scale * inverse
    if kda:
        tiles = [x * scales(DECAY + i) * MMA.rows(ratio, SQUARE) for i, x in enumerate(band.tiles)]
    else:
        tiles = [x * MMA.rows(ratio * chunk.scales[DECAY, 0], SQUARE) for x in band.tiles]

    [predicted] = finish(probes[:1], running=len(probes) - 1)
    rest = narrow(values - predicted * scales(KEY) * MMA.rows(ratio, SQUARE), F16)
    outputs = []
    if chunk.q is not None:
        old = finish(probes[1:])[0] * MMA.rows(ratio, SQUARE)
        start = old if kda else old * scales(QUERY)
        outputs = [begin([Product(rest, chunk.mixers.at[count])], start)]
    tiles = [begin([Product(rest, chunk.mixers.at[i])], x) for i, x in enumerate(tiles)]
    if outputs:
        [output] = finish(outputs, running=count)
        output *= MMA.rows(scale * rule.query_scale(problem.heads.K), SQUARE)
        on_output(output if rule.l2norm else output * scales(OUTPUT))
    return Band(finish(tiles), scale)


def _peaks(tiles: list[jax.Array]) -> jax.Array:
    return jnp.max(functools.reduce(jnp.maximum, map(jnp.abs, tiles)), axis=1)


def _scale_for(peaks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bounds keep the ratio of any two scales finite."""
    return power_of_two(jnp.clip(peaks * (1 / PEAK), 2.0**-62, 2.0**62))
