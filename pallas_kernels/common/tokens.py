"""Loads one head's share of a packed token, one channel a thread."""

import dataclasses

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import gates
from pallas_kernels.mosaic.layouts import load
from pallas_kernels.spec import Heads, Rule, Tokens


@dataclasses.dataclass(frozen=True)
class Token:
    """One head's inputs: q and k not yet normalised, and the gates."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array
    #: One that holds q and k exactly.
    dtype: DTypeLike


def channels(heads: Heads, head: jax.Array) -> list[pl.Slice]:
    """Where a value head's q, k and v lie in a packed token."""
    sizes = heads.K, heads.K, heads.V
    return [pl.ds(start, size) for start, size in zip(heads.starts(head), sizes, strict=True)]


def load_token(
    tokens: Tokens, index: jax.Array, head: jax.Array, heads: Heads, rule: Rule
) -> Token:
    q, k, v = (load(tokens.qkv.at[index, part]) for part in channels(heads, head))
    raw = tokens.a.at[index, head], tokens.A_log.at[head], tokens.dt_bias.at[head]
    a, A_log, dt_bias = map(load, raw)
    beta = rule.beta_scale * gates.sigmoid(load(tokens.b.at[index, head]))
    log_decay = gates.log_decay(a, A_log, dt_bias, rule.lower_bound)
    return Token(q, k, v, log_decay, beta, tokens.qkv.dtype)
