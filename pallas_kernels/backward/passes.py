"""The forward and the backward pass from end to end, and when they apply."""

import dataclasses
from typing import Any

from pallas_kernels.backward.chunk import Memory
from pallas_kernels.backward.chunks import find_gradients
from pallas_kernels.backward.documents import Documents
from pallas_kernels.backward.jobs import Work, count_per_sm
from pallas_kernels.backward.mixers import find_mixers
from pallas_kernels.backward.scans import Places, scan
from pallas_kernels.prefill import chunked
from pallas_kernels.prefill.chunked import as_matrices
from pallas_kernels.prefill.pipeline import Pipeline
from pallas_kernels.prefill.problem import Problem
from pallas_kernels.spec import Array, Device, Kept, ReadyTokens, Rule


def obstacle(
    tokens: ReadyTokens,
    initial_state: Array,
    rule: Rule,
    device: Device,
    keeps: bool = True,
    **_: Any,
) -> str | None:
    """A forward pass that `keeps` its states needs the backward one to run too."""
    if reason := chunked.obstacle(tokens, initial_state, initial_state, rule, keeps, device):
        return reason
    problem = Problem.of(tokens, initial_state, initial_state, rule)
    back, memory = dataclasses.replace(problem, retreats=True), Memory.for_gradients(problem)
    if keeps and not (count_per_sm(memory, device) and Pipeline.of(back, device, True)):
        sizes = f"K = {problem.heads.K} and V = {problem.heads.V}"
        return f"the gradients of a chunk at {sizes} do not fit in shared memory"
    return None


def forward(
    tokens: ReadyTokens,
    initial_state: Array,
    cu_seqlens: Array | None,
    segment_ids: Array | None,
    *,
    rule: Rule,
    keeps: bool,
) -> tuple[Array, ...]:
    documents = Documents.of(tokens.q.shape[0], initial_state.shape[0], cu_seqlens, segment_ids)
    problem = Problem.of(tokens, initial_state, documents.rows, rule)
    places = Places.of(problem.tokens, initial_state.shape[0], cu_seqlens)
    batch = documents.batch(as_matrices(tokens))
    out, final, *kept = scan(problem, batch, initial_state, places, keeps)
    return out.reshape(*tokens.v.shape), final, *(kept or [None, None])


def backward(
    tokens: ReadyTokens,
    initial_state: Array,
    cu_seqlens: Array | None,
    segment_ids: Array | None,
    kept: Kept,
    d_out: Array,
    d_final: Array,
    *,
    rule: Rule,
) -> tuple[Array, ...]:
    documents = Documents.of(tokens.q.shape[0], d_final.shape[0], cu_seqlens, segment_ids)
    problem = Problem.of(tokens, d_final, documents.rows, rule)
    back = documents.batch(as_matrices(tokens._replace(v=d_out)), last_first=True)
    places = Places.of(problem.tokens, d_final.shape[0], cu_seqlens)
    retreat = dataclasses.replace(problem, retreats=True)
    d_initial, *of_states = scan(retreat, back, d_final, places, True)
    batch = documents.batch(as_matrices(tokens))
    mixers = find_mixers(problem, batch, places)
    found = find_gradients(
        problem, Work(batch, places, mixers, back.tokens[2], (kept, Kept(*of_states)))
    )
    shaped = (x.reshape(*like.shape) for x, like in zip(found[:4], tokens, strict=False))
    return *shaped, found.beta if found.b is None else found.b, found.A_log, d_initial
