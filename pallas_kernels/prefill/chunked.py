"""Prefill from end to end: its forms, and when each applies."""

import math
from typing import Any, TypeVar

import jax.numpy as jnp

from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic import target
from pallas_kernels.prefill.chain import chain
from pallas_kernels.prefill.pipeline import Pipeline
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.results import Results
from pallas_kernels.prefill.split import WIDEST_KEYS, resume, summarize, useful_pieces
from pallas_kernels.prefill.whole import whole
from pallas_kernels.spec import (
    Array,
    Device,
    InPlace,
    ReadyTokens,
    Rule,
    Saves,
    Tokens,
    Tracks,
    head_size_obstacle,
    state_shape,
)

#: Splitting more than doubles the work, so fewer pieces than this are no gain.
WORTHWHILE_PIECES = 6
#: For fewer tokens, its three launches cost more than they save.
SHORTEST_SPLIT = 2304
Bundle = TypeVar("Bundle", bound=Tokens | ReadyTokens)


def obstacle(
    tokens: Tokens | ReadyTokens,
    pool: Array,
    slots: Array,
    rule: Rule,
    chunk_states: bool,
    device: Device,
    **_: Any,
) -> str | None:
    if tokens[0].dtype == jnp.float32:
        return "the Mosaic prefill kernel serves bfloat16 and float16 activations, not float32"
    V, K = state_shape(pool)[2:]
    if reason := head_size_obstacle(K, V):
        return reason
    if not Pipeline.of(Problem.of(tokens, pool, slots, rule), device, chunk_states):
        return f"a step of prefill at K = {K} does not fit in shared memory"
    return None


def split_obstacle(pool: Array, **more: Any) -> str | None:
    if pool.shape[3] > WIDEST_KEYS:
        return f"prefill splits a sequence for K up to {WIDEST_KEYS}, not {pool.shape[3]}"
    return obstacle(pool=pool, **more)


def prefers_split(
    tokens: Tokens | ReadyTokens, pool: Array, slots: Array, rule: Rule, device: Device, **_: Any
) -> bool:
    problem = Problem.of(tokens, pool, slots, rule)
    bands = problem.sequences * problem.heads.HV * problem.bands
    is_long = problem.tokens >= SHORTEST_SPLIT * problem.sequences
    return is_long and 0 < bands * WORTHWHILE_PIECES <= device.sms


def prefill(
    tokens: Tokens | ReadyTokens,
    pool: InPlace,
    slots: Array,
    cu_seqlens: Array,
    fresh: Array | None,
    saves: Saves | None,
    tracks: Tracks | None = None,
    *,
    rule: Rule,
    chunk_states: bool,
    inplace_update: bool = True,
    form: str | None = None,
) -> tuple[Array, ...]:
    """`form` is "split", or "fused", which gives a long sequence no more blocks than another."""
    problem = Problem.of(tokens, pool, slots, rule, inplace_update)
    batch = Batch(as_matrices(tokens), slots, Packing.of(cu_seqlens, problem.tokens), fresh, saves)
    results = Results.of(problem, batch.packing, chunk_states, tracks)
    if form == "split":
        pieces = max(2, useful_pieces(problem, target.current().device))
        starts = chain(problem, batch, pool.value, summarize(problem, batch, pool, pieces), pieces)
        out, *states = resume(problem, batch, pool, results, starts, pieces)
    else:
        out, *states = whole(problem, batch, pool, results, crews=form != "fused")
    out = out.reshape(problem.tokens, problem.heads.HV, problem.heads.V)
    return out, states[0] if states else None


def as_matrices(arrays: Bundle) -> Bundle:
    def flat(x: Array) -> Array:
        return x if x is None or x.ndim < 3 else x.reshape(x.shape[0], math.prod(x.shape[1:]))

    return type(arrays)(*map(flat, arrays))
