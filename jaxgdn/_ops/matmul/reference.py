"""The products, and what goes before and after them, in plain JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.spec import NARROW, InputNorm


def project(
    x: jax.Array,
    weights: Sequence[jax.Array],
    norm_weight: jax.Array | None,
    residual: jax.Array | None,
    *,
    norm: InputNorm,
    swiglu: bool,
) -> tuple[jax.Array, ...]:
    x = x if norm_weight is None else normalize(x, norm_weight, norm)
    outputs = [product(x, weight) for weight in weights]
    if swiglu:
        outputs = [_despite_padding(gated)(*outputs)]
    return tuple(outputs) if residual is None else (add(residual, *outputs),)


def normalize(x: jax.Array, weight: jax.Array, norm: InputNorm) -> jax.Array:
    """In float32, which `product` rounds once."""
    return _despite_padding(functools.partial(_normalize, norm=norm))(x, weight)


def add(residual: jax.Array, y: jax.Array) -> jax.Array:
    """Without the barrier XLA hands the sum to the cuBLAS product that makes `y`.

    One of those kernels crashes on a shared GPU. See "Sharing a GPU" in docs/whole_model.md.
    """
    return residual + jax.lax.optimization_barrier(y)


@jax.custom_jvp
def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    if weight.shape[-1] > NARROW:  # Or XLA would copy it beside another on every call.
        x, weight = jax.lax.optimization_barrier((x.astype(weight.dtype), weight))
    return _dot(x, weight)


@product.defjvp
def _product_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    """A padding row may hold NaN, which its cotangent of zero would not keep from the weight."""
    (x, weight), (dx, dweight) = primals, tangents
    return product(x, weight), _dot(dx, weight) + _dot(_finite(x), dweight)


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.dot(x.astype(weight.dtype), weight, precision=precision)


def _normalize(x: jax.Array, weight: jax.Array, norm: InputNorm) -> jax.Array:
    x, weight = x.astype(jnp.float32), weight.astype(jnp.float32)
    x *= jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + norm.eps)
    return x * (norm.offset + weight[None])


def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    """SwiGLU."""
    return (jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)).astype(gate.dtype)


def _despite_padding(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`function`, with derivatives that are finite in a padding row, as those of `product` are."""

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
        return function(*primals), jax.jvp(function, [*map(_finite, primals)], [*tangents])[1]

    guarded = jax.custom_jvp(lambda *arrays: function(*arrays))
    guarded.defjvp(jvp)
    return guarded


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)
