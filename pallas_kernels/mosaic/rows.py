"""A few consecutive rows of a global matrix, one element a thread, of which `count` exist.

All of a thread's addresses are one pointer plus a small offset. Indexing each row would take
several instructions for its address.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import Index, pick, scatter
from pallas_kernels.mosaic.layouts import iota, per_thread
from pallas_kernels.mosaic.target import interpreting


def load_rows(matrix: Ref, first: jax.Array, count: Index, size: int) -> list[jax.Array]:
    """`size` rows, as they are stored. `count` is at least one, and the rest repeat the last."""
    rows: list[Index] = [0, *(jnp.minimum(i, count - 1) for i in range(1, size))]
    if interpreting():
        return [matrix[first + row] for row in rows]
    corner, column = matrix.at[pl.ds(first, 1)], iota(matrix.shape[1])
    return [pick(corner, row, column, size=column.size) for row in rows]


def store_rows(matrix: Ref, first: jax.Array, count: Index, rows: Sequence[jax.Array]) -> None:
    for i, row in enumerate(rows):
        if interpreting():
            pl.when(i < count)(functools.partial(store, matrix.at[first + i], row))
        else:
            corner, column = matrix.at[pl.ds(first, 1)], iota(row.size)
            exists = column * 0 + i < (count if i else 1)
            scatter(corner, [i, column], row, exists, per_thread(row.size))
