"""GDN's gates on their own."""

import jax
import jax.numpy as jnp

F32 = jnp.float32


def gdn_gating(
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    *,
    beta: float,
    threshold: float,
) -> tuple[jax.Array, jax.Array]:
    x = a.astype(F32) + dt_bias.astype(F32)
    softplus = jnp.where(beta * x <= threshold, jax.nn.softplus(beta * x) / beta, x)
    return -jnp.exp(A_log.astype(F32)) * softplus, jax.nn.sigmoid(b.astype(F32))
