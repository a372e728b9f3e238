"""Loads one head's share of a packed token, one channel a thread.

Loading converts nothing, so a kernel can start its copies before it has to wait for the values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, prefetch_at
from pallas_kernels.mosaic.layouts import F32, WARP, iota, load, per_thread
from pallas_kernels.mosaic.rows import load_rows
from pallas_kernels.spec import Heads, Rule, Tokens


class Token(NamedTuple):
    """q and k are not yet normalised."""

    q: jax.Array
    k: jax.Array
    v: jax.Array


class DecayGate(NamedTuple):
    """What a token's log decay is made from."""

    a: jax.Array
    A_log: jax.Array
    dt_bias: jax.Array

    @classmethod
    def load(cls, tokens: Tokens, index: jax.Array, head: jax.Array) -> "DecayGate":
        refs = tokens.a.at[index, head], tokens.A_log.at[head], tokens.dt_bias.at[head]
        return cls(*map(as_stored, refs))

    def log_decay(self, rule: Rule) -> jax.Array:
        a, A_log, dt_bias = (x.astype(F32) for x in self)
        return gates.log_decay(a, A_log, dt_bias, rule.lower_bound)


def beta_of(b: jax.Array, rule: Rule) -> jax.Array:
    return rule.beta_scale * gates.sigmoid(b.astype(F32))


def as_stored(ref: Ref) -> jax.Array:
    return load(ref, dtype=ref.dtype)


def channels(heads: Heads, head: jax.Array) -> list[pl.Slice]:
    """Where a value head's q, k and v lie in a packed token."""
    sizes = heads.K, heads.K, heads.V
    return [pl.ds(start, size) for start, size in zip(heads.starts(head), sizes, strict=True)]


def prefetch_tokens(
    tokens: Tokens, heads: Heads, head: jax.Array, start: jax.Array, end: jax.Array
) -> None:
    """For one warp, in which four lanes take each of the first eight tokens of a range."""
    token, quarter = jnp.minimum(start + (iota(WARP) >> 2), end - 1), iota(WARP) & 3
    for part in channels(heads, head):
        prefetch_at(tokens.qkv, [token, part.start + quarter * (part.size // 4)], per_thread(WARP))
    prefetch_at(tokens.a, [token, head] + [quarter * (heads.K // 4)] * heads.kda, per_thread(WARP))
    prefetch_at(tokens.b, [token, head], per_thread(WARP))


def load_tokens(
    qkv: Ref, heads: Heads, head: jax.Array, first: jax.Array, count: Index = 1, size: int = 1
) -> list[Token]:
    """As `load_rows`."""
    parts = (load_rows(qkv.at[:, part], first, count, size) for part in channels(heads, head))
    return [*map(Token, *parts)]
