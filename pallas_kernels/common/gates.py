"""Gates and activations, in float32 and from the few functions that the GPU has in hardware."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.spec import L2_EPSILON


def sigmoid(x: jax.Array) -> jax.Array:
    # Two fast instructions and a Newton step, where a division would call a subroutine.
    y = 1.0 + jnp.exp(jnp.minimum(-x, 87.0))
    guess = lax.square(lax.rsqrt(y))
    return guess + guess * (1.0 - y * guess)


def activate(x: jax.Array, activation: str | None) -> jax.Array:
    if activation is None:
        return x
    return sigmoid(x) if activation == "sigmoid" else x * sigmoid(x)


def slope(x: jax.Array, activation: str | None) -> Any:
    """The derivative of `activate`."""
    if activation is None:
        return 1.0
    # This is 1 - sigmoid(x) without the cancellation, from the exponential that `sigmoid` takes.
    rest = jnp.exp(jnp.minimum(-x, 87.0)) * (s := sigmoid(x))
    return s * rest if activation == "sigmoid" else s + (x * s) * rest


def softplus(x: jax.Array) -> jax.Array:
    """Accurate in relative terms for very negative x, which is where weak decay comes from."""
    # log(1 + y) = 2 atanh(s) with s = y / (2 + y). Here s <= 1/3, so seven terms reach float32.
    y = jnp.exp(-jnp.abs(x))
    s = y * lax.square(lax.rsqrt(2.0 + y))
    series: Any = 2 / 13
    for n in (11, 9, 7, 5, 3, 1):
        series = series * (s * s) + 2 / n
    return jnp.maximum(x, 0.0) + s * series


def log_decay(
    a: jax.Array, A_log: jax.Array, dt_bias: jax.Array, lower_bound: float | None
) -> jax.Array:
    rate, x = jnp.exp(A_log), a + dt_bias
    return -rate * softplus(x) if lower_bound is None else lower_bound * sigmoid(rate * x)


def log_decay_slopes(
    a: jax.Array, A_log: jax.Array, dt_bias: jax.Array, lower_bound: float | None, g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The derivatives of the `log_decay` g by `a` and by `A_log`."""
    rate, x = jnp.exp(A_log), a + dt_bias
    if lower_bound is None:
        return -rate * sigmoid(x), g
    slope = sigmoid_slope(rate * x) * (lower_bound * rate)
    return slope, slope * x


def sigmoid_slope(x: jax.Array) -> jax.Array:
    small = sigmoid(-jnp.abs(x))
    return small - small * small


def decay(g: jax.Array) -> jax.Array:
    """exp(g) for g <= 0, correctly rounded near 1, where a bias would compound at every step."""
    series = 1.0 + g * (1.0 + g * (1 / 2 + g * (1 / 6 + g * (1 / 24))))
    return jnp.where(g > -1 / 16, series, jnp.exp(g))


def inverse_norm(sum_of_squares: jax.Array) -> jax.Array:
    return lax.rsqrt(sum_of_squares + L2_EPSILON)
