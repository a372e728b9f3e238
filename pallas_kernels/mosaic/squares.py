"""Short names for work on squares of 64 x 64, whose rows are tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index
from pallas_kernels.mosaic.layouts import MMA, full, iota
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get

#: Gives a left operand's tiles by their numbers.
Left = Callable[[Index], jax.Array]


def floats_of(tile: Ref, dtype: Any = jnp.float16) -> jax.Array:
    return widen(get(tile, dtype), MMA.layout)


def by_row(x: jax.Array) -> jax.Array:
    return MMA.rows(x, SQUARE)


def row_sums(x: jax.Array) -> jax.Array:
    return jnp.sum(x, axis=1)


def zeros() -> jax.Array:
    return full(SQUARE, 0, MMA.layout)


def zero_rows() -> jax.Array:
    return full((TILE,), 0, MMA.per_row)


def halves_by_row(x: jax.Array) -> jax.Array:
    return by_row(x.astype(jnp.float16))


def tokens() -> jax.Array:
    return iota(TILE, MMA.per_row)


def getter(matrix: Ref) -> Left:
    return lambda tile: get(matrix.at[tile], matrix.dtype)


def inner_products(*pairs: tuple[Left, Ref]) -> list[jax.Array]:
    """Those of the rows of each pair of matrices, which have the same number of tiles."""
    count = pairs[0][1].shape[0]
    sums: list[Any] = [None] * len(pairs)
    for first in range(0, count, 2):  # More tiles at once would take too many registers.
        tiles = range(first, min(first + 2, count))
        terms = [[(x(i), y.at[i]) for i in tiles] for x, y in pairs]
        begun = (begin(*x, start=y, transposed=True) for x, y in zip(terms, sums, strict=True))
        sums = finish([*begun])
    return sums


def repeat(count: int, visit: Callable[..., Any], carry: Any = None) -> Any:
    """It is a real loop, which spares registers and the instruction cache."""
    return lax.fori_loop(0, count, visit, carry)
