"""The products in plain JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.spec import NARROW


@jax.custom_jvp
def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    if weight.shape[-1] > NARROW:  # Or XLA would copy it beside another on every call.
        x, weight = jax.lax.optimization_barrier((x, weight))
    return _dot(x, weight)


@product.defjvp
def _product_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    """A padding row may hold NaN, which its cotangent of zero would not keep from the weight."""
    (x, weight), (dx, dweight) = primals, tangents
    return product(x, weight), _dot(dx, weight) + _dot(jnp.where(jnp.isfinite(x), x, 0), dweight)


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.dot(x.astype(weight.dtype), weight, precision=precision)
