"""The gated delta rule, and plain decode."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.indexing import is_live, take_live, take_tokens, where_rows, write
from pallas_kernels.spec import L2_EPSILON, Heads, InPlace, ReadyTokens, Rule, Tokens

F32 = jnp.float32


class Steps(NamedTuple):
    """In float32, with leading axes [..., HV]. q and k are normalised, and q is scaled."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    #: The log decay. Its last axis is K for KDA and 1 for GDN.
    g: jax.Array
    #: The write strength, with a last axis of 1.
    beta: jax.Array


def steps(given: Tokens | ReadyTokens, heads: Heads, rule: Rule, places: Any = None) -> Steps:
    """What the recurrence does at each token, or at those in `places`."""

    def chosen(x: Any) -> Any:
        return x if places is None or x is None else take_tokens(x, places)

    if isinstance(given, Tokens):
        q, k, v = _unpack(chosen(given.qkv), heads)
        g, beta, b = map(chosen, (given.a, None, given.b))
    else:
        q, k, v, g, beta, b = map(chosen, given[:6])
    if given.A_log is not None:
        g = _log_decay(g, given.A_log, given.dt_bias, rule.lower_bound)
    if b is not None:
        beta = rule.beta_scale * _sigmoid(b.astype(F32))

    def for_value_heads(x: jax.Array) -> jax.Array:
        x = x.astype(F32)
        if rule.l2norm:
            x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)
        return jnp.repeat(x, heads.group, axis=-2)

    g = g if heads.kda else g[..., None]
    q = for_value_heads(q) * rule.query_scale(q.shape[-1])
    return Steps(q, for_value_heads(k), v.astype(F32), g.astype(F32), beta.astype(F32)[..., None])


def without_padding(tokens: Tokens, live: jax.Array) -> Tokens:
    """With zeros in the other rows. Masking only the output would let a NaN reach a gradient."""
    return Tokens._make([*(where_rows(live, x) for x in tokens[:3]), *tokens[3:]])


def _unpack(qkv: jax.Array, heads: Heads) -> list[jax.Array]:
    parts = jnp.split(qkv, [heads.H * heads.K, 2 * heads.H * heads.K], axis=-1)
    shapes = (heads.H, heads.K), (heads.H, heads.K), (heads.HV, heads.V)
    return [x.reshape(*qkv.shape[:-1], *shape) for x, shape in zip(parts, shapes, strict=True)]


def _log_decay(
    a: jax.Array, A_log: jax.Array, dt_bias: jax.Array, lower_bound: float | None
) -> jax.Array:
    raw, rate = a.astype(F32) + dt_bias.astype(F32), jnp.exp(A_log.astype(F32))
    rate = rate[:, None] if dt_bias.ndim == 2 else rate
    if lower_bound is None:
        return -rate * jax.nn.softplus(raw)
    return lower_bound * _sigmoid(rate * raw)


# JAX's own derivative has the factor 1 - sigmoid(x), which loses its digits as x grows.
_sigmoid = jax.custom_jvp(lambda x: jax.nn.sigmoid(x))
_sigmoid.defjvps(lambda tangent, y, x: tangent * y * _sigmoid(-x))


def step(state: jax.Array, token: Steps) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The next state, the output and the delta. Products are elementwise, so never TF32."""
    q, k, g = (x[..., None, :] for x in (token.q, token.k, token.g))
    state *= jnp.exp(g)
    delta = token.beta * (token.v - jnp.sum(state * k, axis=-1))
    state += delta[..., None] * k
    return state, jnp.sum(state * q, axis=-1), delta


def decode(
    tokens: Tokens, pool: InPlace, slots: jax.Array, *, rule: Rule, out_dtype: str | None
) -> tuple[jax.Array]:
    live = is_live(slots, pool)
    token = steps(without_padding(tokens, live), Heads.of(tokens, pool), rule)
    state, out, _ = step(take_live(pool.value, slots).astype(F32), token)
    write(pool, slots, state)
    return (where_rows(live, out)[:, None].astype(out_dtype or tokens.qkv.dtype),)
