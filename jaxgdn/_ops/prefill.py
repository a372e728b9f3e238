"""Prefill, from packed tokens or from ready-made ones."""

import functools
from typing import Any

import jax

from jaxgdn._core import backends, contracts, debug
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.flush import FLUSH
from jaxgdn._state.cache import ReplayCache, join, split
from jaxgdn._xla import prefill as xla
from pallas_kernels.prefill import chunked
from pallas_kernels.spec import (
    Cursors,
    Flags,
    Offsets,
    Pool,
    ReadyTokens,
    Rule,
    Saves,
    Slots,
    Tokens,
    Tracks,
    Updated,
    state_rows,
)


def _packed(
    tokens: Tokens,
    pool: Updated[Pool],
    slots: Slots,
    cu_seqlens: Offsets,
    fresh: Flags | None,
    saves: Saves | None,
    *,
    rule: Rule,
    chunk_states: bool,
) -> tuple[Result, Result | None]:
    contracts.packed_heads(tokens.qkv, pool)
    contracts.rule(rule)
    contracts.saves(saves)
    return _results(tokens.qkv, pool, slots, chunk_states)


def _ready(
    tokens: ReadyTokens,
    pool: Updated[Pool],
    slots: Slots,
    cu_seqlens: Offsets,
    fresh: Flags | None,
    saves: Saves | None,
    tracks: Tracks | None,
    *,
    rule: Rule,
    chunk_states: bool,
    inplace_update: bool,
) -> tuple[Result, Result | None]:
    contracts.rule(rule)
    contracts.saves(saves)
    if tracks:
        _check_tracks(tracks)
    return _results(tokens.v, pool, slots, chunk_states)


def _check_tracks(tracks: Tracks) -> None:
    contracts.require(all(tracks), "`track_state` and `track_chunk_idx` must be given together")
    states = tracks.track_state
    contracts.contiguous(states, 1)
    aligned = states.offset % 16 == 0 and (states.strides or (0,))[0] % 4 == 0
    contracts.require(aligned, "each row of `track_state` must start on a multiple of 16 bytes")


def _results(like: Any, pool: Any, slots: Any, chunk_states: bool) -> tuple[Result, Result | None]:
    tokens, (_, HV, V, K) = like.shape[0], pool.shape
    states = Result((state_rows(tokens, slots.size), HV, V, K), like.dtype_name)
    return Result((tokens, HV, V), like.dtype_name), states if chunk_states else None


def _saved(cursors: Updated[Cursors], slots: Slots, saves: Saves) -> tuple[()]:
    return ()


_BACKENDS = (
    *backends.mosaic(
        functools.partial(chunked.prefill, form="split"),
        ("mosaic-split", "interpret-split"),
        obstacle=chunked.split_obstacle,
        suits=chunked.prefers_split,
        varies_because="where it cuts a sequence depends on the batch",
    ),
    *backends.mosaic(chunked.prefill, obstacle=chunked.obstacle),
    *backends.mosaic(
        functools.partial(chunked.prefill, form="fused"),
        ("mosaic-fused", "interpret-fused"),
        obstacle=chunked.obstacle,
    ),
    backends.xla(xla.prefill),
)
PREFILL = Operation("prefill", _packed, *_BACKENDS, faults=debug.no_more_checks)
READY_PREFILL = Operation("prefill", _ready, *_BACKENDS, faults=debug.no_more_checks)
_EMPTY_SAVED_RINGS = Operation("prefill", _saved, backends.xla(xla.empty_saved_rings))


def prefill(
    qkv: jax.Array,
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    pool: jax.Array | ReplayCache,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    fresh: jax.Array | None = None,
    *,
    save_at: jax.Array | None = None,
    save_slots: jax.Array | None = None,
    chunk_states: bool = False,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """Advances packed sequences by any number of tokens each, 64 at a time.

    Args:
      qkv, a, b: As for `decode`, with the sequences packed along the first axis.
      pool: A pool, or a `ReplayCache`, whose `slots` are flushed first and lose their drafts.
      slots: [N] int32.
      cu_seqlens: [N + 1] int32. Sequence n has the tokens from cu_seqlens[n] to cu_seqlens[n + 1].
      fresh: [N] bool or int32. Where set, the sequence starts from zero whatever its slot holds.
      save_at, save_slots: [N] int32, for prefix caching. Sequence n's state after its first
        save_at[n] tokens also goes to the slot save_slots[n], whose ring is emptied. That must be
        a slot that the call does not otherwise use. One outside the pool saves nothing.
      chunk_states: Whether to return the state before each chunk too.
      backend: Also "mosaic-split", which cuts a long sequence into pieces that advance at once,
        and "mosaic-fused", which gives each head one block and needs no temporaries.

    Returns:
      The output [tokens, HV, V], and the new pool or cache. With `chunk_states` also
      [(tokens + 63 N) // 64, HV, V, K] in the dtype of `qkv`: ceil(length / 64) states for each
      sequence in turn, then zeros.
    """
    (pool, ring), tokens = split(pool), Tokens(qkv, a, b, A_log, dt_bias)
    rows = slots, cu_seqlens, fresh, Saves(save_at, save_slots)
    options: dict[str, Any] = {"rule": Rule(scale, l2norm, lower_bound, beta_scale)}
    options |= {"chunk_states": chunk_states, "backend": backend, "deterministic": deterministic}
    if ring:
        PREFILL.validate(tokens, pool, *rows, **options)  # A cache of refs changes at once.
        family = PREFILL.family(backend)
        pool, ring = FLUSH(
            pool, ring, slots, drop_drafts=True, backend=family, deterministic=deterministic
        )
    out, states, pool = PREFILL(tokens, pool, *rows, **options)
    if ring and save_slots is not None:
        [cursors] = _EMPTY_SAVED_RINGS(ring.cursors, slots, rows[-1], backend="xla")
        ring = ring._replace(cursors=cursors)
    return (out, join(pool, ring), states) if chunk_states else (out, join(pool, ring))
