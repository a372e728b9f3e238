"""Prefill, from packed tokens or from ready-made ones."""

import functools
from typing import Any, NamedTuple

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.indexing import written_slots
from jaxgdn._ops.recurrent import prefill_reference as xla
from jaxgdn._ops.recurrent.replay import FLUSH
from jaxgdn._ops.recurrent.states import READ, WRITE
from jaxgdn._state.cache import Cache, split
from pallas_kernels.prefill import chunked
from pallas_kernels.spec import (
    Array,
    Checkpoints,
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
    state_shape,
)


class Prompts(NamedTuple):
    """The rows of a prefill, as its operations take them."""

    slots: Array
    cu_seqlens: Array
    fresh: Array | None
    saves: Saves | None


def _packed(
    tokens: Tokens,
    pool: Updated[Checkpoints],
    slots: Slots,
    cu_seqlens: Offsets,
    fresh: Flags | None,
    saves: Saves | None,
    *,
    rule: Rule,
    chunk_states: bool,
) -> tuple[Result, Result | None]:
    """A call on an 8-bit pool is only checked. `advance` runs it on copies."""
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
    inplace_update: bool = True,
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
    tokens, (_, HV, V, K) = like.shape[0], state_shape(pool)
    states = Result((state_rows(tokens, slots.size), HV, V, K), like.dtype_name)
    return Result((tokens, HV, V), like.dtype_name), states if chunk_states else None


_BACKENDS = (
    *backends.mosaic(
        functools.partial(chunked.prefill, form="split"),
        {"mosaic-split": backends.MOSAIC, "interpret-split": backends.INTERPRET},
        backends.TENSOR_CORES,
        obstacle=chunked.split_obstacle,
        suits=chunked.prefers_split,
        varies_because="where it cuts a sequence depends on the batch",
    ),
    *backends.mosaic(chunked.prefill, needs=backends.TENSOR_CORES, obstacle=chunked.obstacle),
    *backends.mosaic(
        functools.partial(chunked.prefill, form="fused"),
        {"mosaic-fused": backends.MOSAIC, "interpret-fused": backends.INTERPRET},
        backends.TENSOR_CORES,
        obstacle=chunked.obstacle,
    ),
    backends.xla(xla.prefill),
)
PREFILL = Operation("prefill", _packed, *_BACKENDS, faults=faults.OF_ROWS)
#: As FLA and SGLang call it.
CHUNK_RULE = Operation("chunk_gated_delta_rule", _ready, *_BACKENDS, faults=faults.OF_ROWS)


def prefill(
    front: FrontEnd,
    qkv: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    pool: Array | Cache,
    slots: Array,
    cu_seqlens: Array,
    fresh: Array | None = None,
    *,
    save_at: Array | None = None,
    save_slots: Array | None = None,
    chunk_states: bool = False,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """Advances packed sequences by any number of tokens each.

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
        and "mosaic-fused", which gives each head one block however long its sequence is.

    Returns:
      The output [tokens, HV, V], and the new pool or cache. With `chunk_states` also
      [(tokens + 63 N) // 64, HV, V, K] in the dtype of `qkv`: ceil(length / 64) states for each
      sequence in turn, then zeros.
    """
    out, states, pool = advance(
        front,
        Tokens(qkv, a, b, A_log, dt_bias),
        pool,
        Prompts(slots, cu_seqlens, fresh, Saves(save_at, save_slots)),
        rule=Rule(scale, l2norm, lower_bound, beta_scale),
        chunk_states=chunk_states,
        backend=backend,
        deterministic=deterministic,
    )
    return (out, pool, states) if chunk_states else (out, pool)


def advance(
    front: FrontEnd, tokens: Tokens, state: Array | Cache, prompts: Prompts, **options: Any
) -> tuple[Any, ...]:
    """Runs `PREFILL` on a pool or any cache. Returns its outputs, and then the new `state`."""
    pool, ring = split(state, front.Cache)
    compressed = getattr(pool, "dtype", None) == front.xp.int8
    if not ring:
        if compressed:
            contracts.as_states(front.describe("pool", pool), compressible=False)
        return front.run(PREFILL, tokens, pool, *prompts, **options)

    front.validate(PREFILL, tokens, pool, *prompts, **options)  # Nothing is written before this.
    choice: dict[str, Any] = {"deterministic": options.get("deterministic", False)}
    choice["backend"] = PREFILL.family(options["backend"])
    slots, saves = prompts.slots, prompts.saves or Saves(None, None)
    if compressed:  # The rows advance as float32 copies.
        indices = map(front.as_int32, (*prompts[:3], saves.save_slots))
        sources, own, saved, targets = _stand_ins(front.xp, pool.shape[0], *indices)
        [copies] = front.run(READ, pool, ring, sources, **choice)
        prompts = prompts._replace(slots=own, saves=Saves(saves.save_at, saved))
        *outputs, copies = front.run(PREFILL, tokens, copies, *prompts, **options)
        front.inherit(ring.deltas, copies)
        pool, cursors = front.run(WRITE, pool, ring.cursors, targets, copies, **choice)
        # Only the rows without tokens have anything left to fold.
        ring = ring._replace(cursors=cursors)
        pool, ring = front.run(FLUSH, pool, ring, slots, drop_drafts=True, **choice)
    else:
        if saves.save_slots is not None:  # The flush empties their rings, and their states follow.
            indices = map(front.as_int32, (slots, saves.save_slots))
            slots = written_slots(front.xp, pool.shape[0], *indices)
        pool, ring = front.run(FLUSH, pool, ring, slots, drop_drafts=True, **choice)
        *outputs, pool = front.run(PREFILL, tokens, pool, *prompts, **options)
    return *outputs, front.join(state, pool, ring)


def _stand_ins(
    xp: Any, count: int, slots: Array, cu_seqlens: Array, fresh: Array, save_slots: Array
) -> tuple[Array, Array, Array, Array]:
    """The slots of a prefill that runs on copies. `xp` is JAX's NumPy or torch.

    Row n has state n of the copies, and saves to state n after all those. `count` is the number of
    real slots, and all indices are int32.

    Returns:
      The real slot that each copy is read from, the rows' slots and save slots among the copies,
      and the real slot that each copy is written to. A row that changes nothing is not written,
      since that would round it again.
    """
    live = (slots >= 0) & (slots < count)
    rows = xp.cumsum(xp.ones_like(slots), 0, dtype=slots.dtype) - 1
    sources, changes = slots, (cu_seqlens[1:] != cu_seqlens[:-1]) & (cu_seqlens[1:] > 0)
    if fresh is not None:
        sources, changes = xp.where(fresh != 0, -1, slots), changes | (fresh != 0)
    own, targets = xp.where(live, rows, -1), xp.where(changes, slots, -1)
    if save_slots is None:
        return sources, own, None, targets
    saving = live & (save_slots >= 0) & (save_slots < count)
    apart = save_slots != slots  # Otherwise the prefill must see the mistake too.
    saved = xp.where(saving, xp.where(apart, rows + len(slots), rows), -1)
    targets = [xp.where(apart, targets, slots), xp.where(saving & apart, save_slots, -1)]
    return xp.concatenate([sources, xp.full_like(slots, -1)]), own, saved, xp.concatenate(targets)
