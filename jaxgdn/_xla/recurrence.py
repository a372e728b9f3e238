"""The gated delta rule, and plain decode."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxgdn._xla.indexing import put, take, where_rows
from pallas_kernels.launch import Results
from pallas_kernels.model import L2_EPSILON, Heads, Rule, is_live

F32 = jnp.float32


class Tokens(NamedTuple):
    """In float32, with leading axes [..., HV]. q and k are normalised, and q is scaled."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    #: The log decay. Its last axis is K for KDA and 1 for GDN.
    g: jax.Array
    #: The write strength, with a last axis of 1.
    beta: jax.Array


def prepare(
    q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, rule: Rule
) -> Tokens:
    """From q and k by key head, and ready-made gates."""

    def for_value_heads(x: jax.Array) -> jax.Array:
        x = x.astype(F32)
        if rule.l2norm:
            x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)
        return jnp.repeat(x, v.shape[-2] // x.shape[-2], axis=-2)

    g = g if g.ndim == v.ndim else g[..., None]
    q = for_value_heads(q) * rule.query_scale(q.shape[-1])
    return Tokens(q, for_value_heads(k), v.astype(F32), g.astype(F32), beta.astype(F32)[..., None])


def unpack(x: Mapping[str, jax.Array], rule: Rule) -> Tokens:
    """From a packed `qkv` and the raw gate inputs, with any leading axes."""
    heads, leading = Heads.of(x["qkv"], x["pool"]), x["qkv"].shape[:-1]
    q, k, v = jnp.split(x["qkv"], [heads.H * heads.K, 2 * heads.H * heads.K], axis=-1)
    q, k = (y.reshape(*leading, heads.H, heads.K) for y in (q, k))
    raw = x["a"].astype(F32) + x["dt_bias"].astype(F32)
    rate = jnp.exp(x["A_log"].astype(F32))
    rate = rate[:, None] if x["dt_bias"].ndim == 2 else rate
    if rule.lower_bound is None:
        g = -rate * jax.nn.softplus(raw)
    else:
        g = rule.lower_bound * jax.nn.sigmoid(rate * raw)
    beta = jax.nn.sigmoid(x["b"].astype(F32))
    return prepare(q, k, v.reshape(*leading, heads.HV, heads.V), g, beta, rule)


def step(state: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The next state, the output and the delta. Products are elementwise, so never TF32."""
    q, k, g = (x[..., None, :] for x in (token.q, token.k, token.g))
    state *= jnp.exp(g)
    delta = token.beta * (token.v - jnp.sum(state * k, axis=-1))
    state += delta[..., None] * k
    return state, jnp.sum(state * q, axis=-1), delta


def decode(*, rule: Rule, out_dtype: DTypeLike | None = None, **x: jax.Array) -> Results:
    pool, slots = x["pool"], x["slots"]
    state, out, _ = step(take(pool, slots).astype(F32), unpack(x, rule))
    out = where_rows(is_live(slots, pool), out)[:, None].astype(out_dtype or x["qkv"].dtype)
    return {"out": out, "pool": put(pool, slots, state)}
