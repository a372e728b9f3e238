"""Prefill from end to end: its forms, and when each applies."""

import dataclasses
import math
from typing import Any, TypeVar

import jax.numpy as jnp

from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.norm import gated_norm
from pallas_kernels.prefill.chain import chain
from pallas_kernels.prefill.epilogue import norm_long
from pallas_kernels.prefill.fused import fused, owns_heads, shortest_long
from pallas_kernels.prefill.jobs import prepare_all, shared_memory
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.results import Results
from pallas_kernels.prefill.scan import scan
from pallas_kernels.prefill.split import WIDEST_KEYS, resume, summarize, useful_pieces
from pallas_kernels.spec import (
    Array,
    Device,
    GatedNorm,
    InPlace,
    NormGate,
    ReadyTokens,
    Rule,
    Saves,
    Tokens,
    Tracks,
    head_size_obstacle,
)

#: Splitting more than doubles the scan's work, so fewer pieces than this are no gain.
WORTHWHILE_PIECES = 6
Bundle = TypeVar("Bundle", bound=Tokens | ReadyTokens | NormGate)


def obstacle(
    tokens: Tokens | ReadyTokens, pool: Array, slots: Array, rule: Rule, device: Device, **_: Any
) -> str | None:
    if tokens[0].dtype == jnp.float32:
        return "the Mosaic prefill kernel serves bfloat16 and float16 activations, not float32"
    V, K = pool.shape[2:]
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
    return _run(
        problem, batch, pool, Results.of(problem, batch.packing, chunk_states, tracks), form
    )


def normed_prefill(
    tokens: Tokens,
    gate: NormGate,
    pool: InPlace,
    slots: Array,
    cu_seqlens: Array,
    fresh: Array | None,
    saves: Saves | None,
    *,
    rule: Rule,
    norm: GatedNorm,
    form: str | None = None,
) -> tuple[Array, ...]:
    """`prefill` and the gated norm, which the fused form of GDN applies itself.

    On an H100, KDA is faster with a launch for the norm.
    """
    problem = Problem.of(tokens, pool, slots, rule)
    batch = Batch(_as_matrices(tokens), slots, Packing.of(cu_seqlens, problem.tokens), fresh, saves)
    results = Results.of(problem, batch.packing, False, None)
    normed = dataclasses.replace(problem, norm=norm)
    fits = problem.heads.V % TILE == 0 and gate.z.dtype == problem.dtype and owns_heads(normed)
    if fits and form != "split" and not problem.heads.kda:
        return _run(normed, batch._replace(gate=_as_matrices(gate)), pool, results, form)[:1]
    out, _ = _run(problem, batch, pool, results, form)
    return gated_norm(out, gate.z, gate.norm_weight, None, norm=norm, keep_zeros=True)


def _run(
    problem: Problem, batch: Batch, pool: InPlace, results: Results, form: str | None
) -> tuple[Array, ...]:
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
        out, *states = (x.value for x in _scan(problem, batch, pool, results, None))
    else:
        shortest = shortest_long(problem)
        written = _scan(problem, batch, pool, results, shortest)
        fused(problem, batch, pool, Results(*written, *results[len(written) :]), shortest - 1)
        out, *states = (x.value for x in written)
    return out.reshape(problem.tokens, heads.HV, heads.V), states[0] if states else None


def _scan(
    problem: Problem, batch: Batch, pool: InPlace, results: Results, shortest: int | None
) -> list[Any]:
    written = [InPlace(x) for x in scan(problem, batch, pool, results, shortest)]
    if problem.norm:
        norm_long(problem, batch, pool.value, written[0], shortest or 1)
    return written


def _as_matrices(arrays: Bundle) -> Bundle:
    def flat(x: Array) -> Array:
        return x if x is None or x.ndim < 3 else x.reshape(x.shape[0], math.prod(x.shape[1:]))

    return type(arrays)(*map(flat, arrays))
