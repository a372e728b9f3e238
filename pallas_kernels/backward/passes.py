"""The forward and the backward pass from end to end, and when they apply."""

import dataclasses
from typing import Any

from pallas_kernels.backward.chunks import find_gradients
from pallas_kernels.backward.documents import Documents, backwards
from pallas_kernels.backward.jobs import Work, count_per_sm
from pallas_kernels.backward.memory import Memory
from pallas_kernels.backward.repair import repair
from pallas_kernels.backward.scans import Places, as_scanned, scan
from pallas_kernels.prefill import chunked
from pallas_kernels.prefill.chunked import as_matrices
from pallas_kernels.prefill.pipeline import Pipeline
from pallas_kernels.prefill.problem import Problem
from pallas_kernels.spec import Array, Device, Kept, ReadyTokens, Rule, kept_types


def obstacle(
    tokens: ReadyTokens,
    initial_state: Array,
    rule: Rule,
    device: Device,
    keeps: bool = True,
    **_: Any,
) -> str | None:
    """A forward pass that `keeps` its states needs the backward one to run too."""
    if reason := chunked.obstacle(tokens, initial_state, initial_state, rule, False, device):
        return reason
    problem = _problem(tokens, initial_state, initial_state, rule, keeps)
    scans = problem, dataclasses.replace(problem, retreats=True)
    scans_fit = all(Pipeline.of(x, device, False) for x in scans)
    if keeps and not (scans_fit and count_per_sm(Memory.of(problem, device), device)):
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
    problem = _problem(tokens, initial_state, documents.rows, rule, keeps)
    places = Places.of(problem.tokens, initial_state.shape[0], cu_seqlens)
    batch = documents.batch(as_matrices(tokens))
    out, final, *kept = scan(problem, batch, initial_state, places)
    types = kept_types(problem.tokens, *initial_state.shape)
    kept = [x.reshape(*shape) for x, (shape, _) in zip(kept, types, strict=False)]
    return out.reshape(*tokens.v.shape), final, *(kept or [None] * len(types))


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
    problem = _problem(tokens, d_final, documents.rows, rule, keeps=True)
    back = backwards(documents.batch(as_matrices(tokens._replace(v=d_out))))
    places = Places.of(problem.tokens, d_final.shape[0], cu_seqlens)
    retreat = dataclasses.replace(problem, retreats=True)
    d_initial, *of_retreat = scan(retreat, back, d_final, places)
    both = as_scanned(problem, kept), Kept(*of_retreat)
    batch = documents.batch(as_matrices(tokens))
    work = find_gradients(problem, Work(batch, places, back.tokens[2], both))
    found = work.found if problem.heads.kda else repair(problem, work, (initial_state, d_final))
    shaped = (x.reshape(*like.shape) for x, like in zip(found[:4], tokens, strict=False))
    return *shaped, found.beta if found.b is None else found.b, found.A_log, d_initial


def _problem(tokens: ReadyTokens, states: Array, rows: Array, rule: Rule, keeps: bool) -> Problem:
    return dataclasses.replace(Problem.of(tokens, states, rows, rule), trains=True, keeps=keeps)
