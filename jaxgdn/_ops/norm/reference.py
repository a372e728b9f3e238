"""The gated norm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.gradients import as_shares, pull_back
from jaxgdn._ops.recurrent.decode_reference import F32
from pallas_kernels.spec import NORM_SPAN, GatedNorm


def gated_norm(
    x: jax.Array,
    z: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    *,
    norm: GatedNorm,
    centered: bool = False,
    gate_first: bool = False,
    keep_zeros: bool = False,
) -> tuple[jax.Array]:
    if keep_zeros and z is not None:
        z = _finite_at_zeros(x, z)
    activate = jax.nn.sigmoid if norm.activation == "sigmoid" else jax.nn.silu
    gate = 1.0 if z is None else activate(z.astype(F32))
    y = x.astype(F32) * (gate if gate_first else 1.0)
    y = y - y.mean(axis=-1, keepdims=True) if centered else y
    y = y * lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + norm.eps)
    y = y if weight is None else y * weight
    return (((y + (0 if bias is None else bias)) * (1.0 if gate_first else gate)).astype(x.dtype),)


def gated_norm_backward(
    x: jax.Array,
    z: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    d_out: jax.Array,
    **options: Any,
) -> tuple[jax.Array | None, ...]:
    d_out = _finite_at_zeros(x, d_out) if options["keep_zeros"] else d_out
    weights = jax.tree.map(lambda y: jnp.broadcast_to(y, x.shape[1:]), (weight, bias))
    d_x, d_z, *sums = pull_back(functools.partial(gated_norm, **options), (x, z, *weights), d_out)
    d_z = None if z is None else d_z.astype(z.dtype)
    return d_x.astype(x.dtype), d_z, *as_shares(sums, len(x), NORM_SPAN)


def _finite_at_zeros(x: jax.Array, y: jax.Array) -> jax.Array:
    """A zero of `x` need not be padding, so finite values stay for the sake of its gradient."""
    return jnp.where((x != 0) | jnp.isfinite(y), y, 0)
