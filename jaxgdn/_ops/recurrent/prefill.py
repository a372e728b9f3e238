"""Prefill, from packed tokens or from ready-made ones, and with the gated norm after it."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import Backend
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.norm.api import check_norm
from jaxgdn._ops.recurrent import prefill_reference as xla
from jaxgdn._ops.recurrent.flush import FLUSH
from jaxgdn._ops.recurrent.states import READ, WRITE, stand_ins
from jaxgdn._state.cache import RING_FAULTS, ReplayCache, join, split
from pallas_kernels.prefill import chunked
from pallas_kernels.spec import (
    Array,
    Checkpoints,
    Cursors,
    Flags,
    GatedNorm,
    NormGate,
    Offsets,
    Operand,
    Pool,
    ReadyTokens,
    Ring,
    Rule,
    Saves,
    Slots,
    Tokens,
    Tracks,
    Updated,
    is_compressed,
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


def _normed(
    tokens: Tokens,
    gate: NormGate,
    pool: Updated[Pool],
    slots: Slots,
    cu_seqlens: Offsets,
    fresh: Flags | None,
    saves: Saves | None,
    *,
    rule: Rule,
    norm: GatedNorm,
) -> tuple[Result]:
    check_norm(norm)
    return _packed(tokens, pool, slots, cu_seqlens, fresh, saves, rule=rule, chunk_states=False)[:1]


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


def _rows(
    pool: Checkpoints,
    ring: Ring,
    slots: Slots,
    cu_seqlens: Offsets,
    fresh: Flags | None,
    saves: Saves | None,
    qkv: Annotated[Array, Operand("tokens C")],
) -> tuple[()]:
    """The rules for the real slots of a prefill that runs on copies."""
    contracts.packed_heads(qkv, pool)
    contracts.saves(saves)
    return ()


def _saved(cursors: Updated[Cursors], slots: Slots, saves: Saves) -> tuple[()]:
    return ()


def _backends(kernel: Callable[..., Any], reference: Callable[..., Any]) -> tuple[Backend, ...]:
    return (
        *backends.mosaic(
            functools.partial(kernel, form="split"),
            "-split",
            backends.TENSOR_CORES,
            obstacle=chunked.split_obstacle,
            suits=chunked.prefers_split,
            varies_because="where it cuts a sequence depends on the batch",
        ),
        *backends.mosaic(kernel, needs=backends.TENSOR_CORES, obstacle=chunked.obstacle),
        *backends.mosaic(
            functools.partial(kernel, form="fused"),
            "-fused",
            backends.TENSOR_CORES,
            obstacle=chunked.obstacle,
        ),
        backends.xla(reference),
    )


_BACKENDS = _backends(chunked.prefill, xla.prefill)
PREFILL = Operation("prefill", _packed, *_BACKENDS, faults=faults.OF_ROWS)
READY_PREFILL = Operation("prefill", _ready, *_BACKENDS, faults=faults.OF_ROWS)
NORMED_PREFILL = Operation(
    "prefill",
    _normed,
    *_backends(chunked.normed_prefill, xla.normed_prefill),
    faults=faults.OF_ROWS,
)
#: It is only checked, and never runs.
PREFILL_ROWS = Operation("prefill", _rows, backends.xla(lambda *_: ()), faults=RING_FAULTS)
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
      pool: A pool, or a `ReplayCache`, whose `slots` are flushed first and lose their drafts. The
        rows of an 8-bit cache advance in float32, and are rounded once at the end.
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
    tokens, rows = Tokens(qkv, a, b, A_log, dt_bias), (slots, cu_seqlens, fresh)
    options: dict[str, Any] = {"rule": Rule(scale, l2norm, lower_bound, beta_scale)}
    options |= {"chunk_states": chunk_states, "backend": backend, "deterministic": deterministic}
    out, states, pool = _run(PREFILL, [tokens], pool, rows, Saves(save_at, save_slots), options)
    return (out, pool, states) if chunk_states else (out, pool)


def normed_prefill(
    tokens: Tokens,
    gate: NormGate,
    pool: jax.Array | ReplayCache,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    fresh: jax.Array | None,
    *,
    saves: Saves,
    rule: Rule,
    norm: GatedNorm,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """`prefill` and then `gated_rms_norm`, with fewer trips to memory. Padding gives zeros."""
    options = {"rule": rule, "norm": norm, "backend": backend, "deterministic": deterministic}
    return _run(NORMED_PREFILL, [tokens, gate], pool, (slots, cu_seqlens, fresh), saves, options)


def _run(
    operation: Operation,
    inputs: list[Any],
    states: jax.Array | ReplayCache,
    rows: tuple[Any, ...],
    saves: Saves,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    """The outputs, and then the new pool or cache."""
    (pool, ring), slots = split(states), rows[0]
    if ring and is_compressed(Arg.of("pool", pool)):
        return _run_on_copies(operation, inputs, pool, ring, rows, saves, options)
    if ring:
        operation.validate(*inputs, pool, *rows, saves, **options)  # Refs change at once.
        family, deterministic = operation.family(options["backend"]), options["deterministic"]
        pool, ring = FLUSH(
            pool, ring, slots, drop_drafts=True, backend=family, deterministic=deterministic
        )
    *outputs, pool = operation(*inputs, pool, *rows, saves, **options)
    if ring and saves.save_slots is not None:
        [cursors] = _EMPTY_SAVED_RINGS(ring.cursors, slots, saves, backend="xla")
        ring = ring._replace(cursors=cursors)
    return *outputs, join(pool, ring)


def _run_on_copies(
    operation: Operation,
    inputs: list[Any],
    pool: Array,
    ring: Ring,
    rows: tuple[Any, ...],
    saves: Saves,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    """`_run`, for an 8-bit cache."""
    given = PREFILL_ROWS.validate(pool, ring, *rows, saves, inputs[0].qkv, backend="xla")
    _, _, slots, cu_seqlens, fresh, saves, _ = given.values()
    save_at, save_slots = saves or (None, None)
    sources, own, saved, targets = stand_ins(
        jnp, pool.shape[0], slots, cu_seqlens, fresh, save_slots
    )
    choice = {x: options[x] for x in ("backend", "deterministic")}
    choice["backend"] = operation.family(choice["backend"])
    [copies] = READ(pool, ring, sources, **choice)
    *outputs, copies = operation(
        *inputs, copies, own, cu_seqlens, fresh, Saves(save_at, saved), **options
    )
    pool, cursors = WRITE(pool, ring.cursors, targets, copies, **choice)
    # Only the rows without tokens have anything left to fold.
    new = FLUSH(pool, ring._replace(cursors=cursors), slots, drop_drafts=True, **choice)
    return *outputs, join(*new)
