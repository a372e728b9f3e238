"""Prefill from end to end: its forms, and when each applies."""

import math
from typing import Any, TypeVar

import jax.numpy as jnp

from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic import target
from pallas_kernels.prefill.chain import chain
from pallas_kernels.prefill.fused import fused, shortest_long
from pallas_kernels.prefill.jobs import prepare_all, shared_memory
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.results import Results
from pallas_kernels.prefill.scan import scan
from pallas_kernels.prefill.split import WIDEST_KEYS, resume, summarize, useful_pieces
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

#: Splitting more than doubles the scan's work, so fewer pieces than this are no gain.
WORTHWHILE_PIECES = 6
Bundle = TypeVar("Bundle", bound=Tokens | ReadyTokens)


def obstacle(
    tokens: Tokens | ReadyTokens, pool: Array, slots: Array, rule: Rule, device: Device, **_: Any
) -> str | None:
    if tokens[0].dtype == jnp.float32:
        return "the Mosaic prefill kernel serves bfloat16 and float16 activations, not float32"
    V, K = state_shape(pool)[2:]
    if reason := head_size_obstacle(K, V):
        return reason
    if shared_memory(Problem.of(tokens, pool, slots, rule), 1) > device.smem_bytes:
        return f"a chunk of prefill at K = {K} does not fit in shared memory"
    return None


def split_obstacle(pool: Array, **more: Any) -> str | None:
    if pool.shape[3] > WIDEST_KEYS:
        return f"prefill splits a sequence for K up to {WIDEST_KEYS}, not {pool.shape[3]}"
    return obstacle(pool=pool, **more)


def prefers_split(
    tokens: Tokens | ReadyTokens, pool: Array, slots: Array, rule: Rule, device: Device, **_: Any
) -> bool:
    problem = Problem.of(tokens, pool, slots, rule)
    return problem.sequences > 0 and useful_pieces(problem, device) >= WORTHWHILE_PIECES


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
    """`form` is "fused" or "split". By default each sequence gets "fused" or "scan"."""
    problem = Problem.of(tokens, pool, slots, rule, inplace_update)
    batch = Batch(_as_matrices(tokens), slots, Packing.of(cu_seqlens, problem.tokens), fresh, saves)
    results = Results.of(problem, batch.packing, chunk_states, tracks)
    heads, device = problem.heads, target.current().device
    if form == "split":
        pieces, workspace = (
            max(2, useful_pieces(problem, device)),
            prepare_all(problem, batch, pool),
        )
        maps = summarize(problem, batch, workspace, pool, pieces)
        starts = chain(problem, batch, pool.value, maps, pieces)
        out, *states = resume(problem, batch, workspace, pool, results, starts, pieces)
    elif form == "fused":
        out, *states = fused(problem, batch, pool, results, problem.tokens)
    elif target.fixed(problem.sequences * heads.HV * problem.bands <= device.sms):
        out, *states = scan(problem, batch, pool, results, None)
    else:
        shortest = shortest_long(problem)
        written: list[Any] = [InPlace(x) for x in scan(problem, batch, pool, results, shortest)]
        fused(problem, batch, pool, Results(*written, *results[len(written) :]), shortest - 1)
        out, *states = (x.value for x in written)
    return out.reshape(problem.tokens, heads.HV, heads.V), states[0] if states else None


def _as_matrices(arrays: Bundle) -> Bundle:
    def flat(x: Array) -> Array:
        return x if x is None or x.ndim < 3 else x.reshape(x.shape[0], math.prod(x.shape[1:]))

    return type(arrays)(*map(flat, arrays))
