"""What the check compares gradients with: float64 loops over tokens, which JAX differentiates."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._cli.reference import wide


def compared(
    function: Callable[..., Any], truth: Callable[..., Any], inputs: Any, draw: Callable[..., Any]
) -> Iterator[tuple[Any, Any]]:
    """Pairs of outputs and of gradients. `draw` makes the outputs' own gradients."""

    def run(function: Callable[..., Any], inputs: Any, cotangents: Any) -> list[Any]:
        outputs, pull_back = jax.vjp(function, *inputs)
        return jax.tree.leaves((outputs, pull_back(cotangents)))

    types = jax.eval_shape(function, *inputs)
    cotangents = jax.tree.map(lambda x: draw(*x.shape, dtype=x.dtype), types)
    got = jax.jit(functools.partial(run, function))(inputs, cotangents)
    return zip(got, exactly(functools.partial(run, truth), inputs, cotangents), strict=True)


def exactly(function: Callable[..., Any], *inputs: Any) -> Any:
    with jax.enable_x64():
        return wide(jax.jit(function)(*wide(inputs)))


def rule(
    ids: Any, q: Any, k: Any, v: Any, a: Any, b: Any, A_log: Any, dt_bias: Any, first: Any
) -> Any:
    """`gated_delta_rule` with raw gates, for rows whose padding comes last."""
    q, k = (x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(v.shape[2] // x.shape[2], axis=2) for x in (q * q.shape[-1] ** -0.5, k))
    g = -jnp.exp(A_log)[:, None] * jax.nn.softplus(a + dt_bias).reshape(*b.shape, -1)
    goes_on = ids == jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)

    def step(state: Any, token: Any) -> tuple[Any, Any]:
        q, k, v, g, beta, goes_on, live = token
        new = goes_on * state * jnp.exp(g)[:, None]
        new += (beta[:, None] * (v - jnp.sum(new * k[:, None], -1)))[..., None] * k[:, None]
        return jnp.where(live, new, state), live * jnp.sum(new * q[:, None], -1)

    tokens = q, k, v, g, jax.nn.sigmoid(b), goes_on, ids != 0
    return jax.vmap(lambda *row: jax.lax.scan(jax.checkpoint(step), *row))(first, tokens)[::-1]


def conv(x: Any, weight: Any) -> Any:
    """For one document [tokens, C]."""
    padded = jnp.pad(x, ((weight.shape[1] - 1, 0), (0, 0)))
    return jax.nn.silu(sum(tap * padded[i : i + len(x)] for i, tap in enumerate(weight.T)))


def norm(x: Any, z: Any, weight: Any) -> Any:
    return x * weight * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * jax.nn.silu(z)
