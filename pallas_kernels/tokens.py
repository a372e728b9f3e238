"""Loads one head's share of a packed token, one channel a thread."""

import dataclasses
from types import SimpleNamespace

import jax
from jax.experimental import pallas as pl

from pallas_kernels import gates
from pallas_kernels.layouts import load
from pallas_kernels.model import Heads, Rule


@dataclasses.dataclass(frozen=True)
class Token:
    """One head's inputs: q and k not yet normalised, and the gates."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array


def channels(heads: Heads, head: jax.Array) -> list[pl.Slice]:
    """Where a value head's q, k and v lie in a packed token."""
    sizes = heads.K, heads.K, heads.V
    return [pl.ds(start, size) for start, size in zip(heads.starts(head), sizes, strict=True)]


def load_token(
    r: SimpleNamespace, index: jax.Array, head: jax.Array, heads: Heads, rule: Rule
) -> Token:
    q, k, v = (load(r.qkv.at[index, part]) for part in channels(heads, head))
    raw = load(r.a.at[index, head]), load(r.A_log.at[head]), load(r.dt_bias.at[head])
    beta = gates.sigmoid(load(r.b.at[index, head]))
    return Token(q, k, v, gates.log_decay(*raw, rule.lower_bound), beta)
