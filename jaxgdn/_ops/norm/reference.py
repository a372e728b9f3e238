"""The gated norm."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.recurrent.decode_reference import F32
from pallas_kernels.spec import GatedNorm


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
        z = jnp.where(x.any(axis=-1, keepdims=True), z, 0)
    activate = jax.nn.sigmoid if norm.activation == "sigmoid" else jax.nn.silu
    gate = 1.0 if z is None else activate(z.astype(F32))
    y = x.astype(F32) * (gate if gate_first else 1.0)
    y = y - y.mean(axis=-1, keepdims=True) if centered else y
    y = y * lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + norm.eps)
    y = y if weight is None else y * weight
    return (((y + (0 if bias is None else bias)) * (1.0 if gate_first else gate)).astype(x.dtype),)
