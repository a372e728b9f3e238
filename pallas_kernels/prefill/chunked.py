"""Prefill from end to end: its kernels in order, and when they apply."""

from typing import Any

import jax.numpy as jnp

from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic import target
from pallas_kernels.prefill.prepare import prepare
from pallas_kernels.prefill.problem import SIZE, Batch, Problem
from pallas_kernels.prefill.scan import scan
from pallas_kernels.prefill.split import PIECE_CHUNKS, chain, summarize, useful_pieces
from pallas_kernels.spec import CHUNK, Array, Device, Heads, InPlace, ReadyTokens, Rule, Saves, Tokens

#: Splitting more than doubles the scan's work, so fewer pieces than this are no gain.
WORTHWHILE_PIECES = 5
FEWEST_SPLIT_TOKENS = WORTHWHILE_PIECES * PIECE_CHUNKS * CHUNK


def obstacle(tokens: Tokens | ReadyTokens, pool: Array, **_: Any) -> str | None:
    if Heads.of(tokens, pool).kda:
        return "the Mosaic prefill kernel serves GDN, not KDA"
    if pool.shape[2:] != (SIZE, SIZE):
        return f"the Mosaic prefill kernel serves K = V = {SIZE}, not [V, K] = {pool.shape[2:]}"
    if tokens[0].dtype == jnp.float32:
        return "the Mosaic prefill kernel serves bfloat16 and float16 activations, not float32"
    return None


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
    saves: Saves | None = None,
    *,
    rule: Rule,
    chunk_states: bool,
    split: bool = False,
) -> tuple[Array, ...]:
    problem = Problem.of(tokens, pool, slots, rule)
    if isinstance(tokens, ReadyTokens):
        q, k, v = (x.reshape(problem.tokens, x.shape[1] * SIZE) for x in tokens[:3])
        tokens = tokens._replace(q=q, k=k, v=v)
    batch = Batch(tokens, slots, Packing.of(cu_seqlens, problem.tokens))
    prepared, pieces, starts = prepare(problem, batch, pool), 1, None
    if split:
        pieces = max(2, useful_pieces(problem, target.current().device))
        maps = summarize(problem, batch, prepared, pool, pieces)
        starts = chain(problem, pool.value, slots, fresh, maps, pieces)
    out, *states = scan(problem, batch, prepared, pool, fresh, starts, pieces, chunk_states)
    return out.reshape(problem.tokens, problem.heads.HV, SIZE), states[0] if states else None
