"""(I - N)^-1 for a strictly upper triangular 16 x 16 matrix N, to twice float16's precision.

If X inverts the diagonal blocks of some size, the block that joins two of them is that block of
X N X. No intermediate outgrows the inverse, as the powers in repeated squaring would. All that is
in float16, and a step of Newton's method then squares its error.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.blocks import BLOCK, STRIP, transpose
from pallas_kernels.mosaic.products.strip_products import inner
from pallas_kernels.mosaic.products.tensor_cores import narrow, split
from pallas_kernels.mosaic.registers import select_vectors
from pallas_kernels.prefill.problem import F16


def invert(lower: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From N^T, the part of `lower` below the diagonal, the inverse as two float16 terms."""
    row, column = STRIP.indices(BLOCK)
    lower, on_diagonal = jnp.where(column < row, lower, 0.0), row == column
    rounded, rest = split(jnp.where(on_diagonal, -1.0, lower), 2, F16)
    mirrored = narrow(jnp.where(on_diagonal, 1.0, jnp.where(row ^ column == 1, lower, 0.0)), F16)
    inverse = transpose(mirrored)
    for half in (2, 4, 8):
        joins = inner([(inner([(inverse, rounded)], dtype=F16), mirrored)], dtype=F16)
        inverse = select_vectors((row ^ column) & -half == half, joins, inverse, STRIP.layout)
        mirrored = transpose(inverse)
    residual = jnp.where(on_diagonal, 0.0, inner([(inverse, rounded), (inverse, rest)]))
    return inverse, inner([(narrow(residual, F16), mirrored)], dtype=F16)
