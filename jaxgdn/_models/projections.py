"""A layer's matrix products."""

import jax
import jax.numpy as jnp


def project(x: jax.Array, *weights: jax.Array, backend: str) -> tuple[jax.Array, ...]:
    """`x @ weight` for each, in the weights' dtype, which if float32 is not cut to TF32."""
    precision = "highest" if weights[0].dtype == jnp.float32 else None
    return tuple(jnp.dot(x.astype(w.dtype), w, precision=precision) for w in weights)
