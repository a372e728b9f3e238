"""jaxgdn's own recurrent functions on tensors. Each updates its pool or cache in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interop import gradients
from jaxgdn._ops.recurrent.decode import DECODE
from jaxgdn._ops.recurrent.prefill import PREFILL, PREFILL_ROWS
from jaxgdn._ops.recurrent.replay import REPLAY
from jaxgdn._ops.recurrent.states import stand_ins
from jaxgdn._ops.recurrent.verify import COMMIT, VERIFY
from jaxgdn.torch._ops.cache import (
    FLUSH_BRIDGE,
    READ_BRIDGE,
    WRITE_BRIDGE,
    ReplayCache,
    parts,
    split,
)
from jaxgdn.torch._runtime import plan
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import Ring, Rule, Saves, Tokens

_DECODE, _REPLAY, _VERIFY, _COMMIT, _PREFILL = map(
    Bridge, (DECODE, REPLAY, VERIFY, COMMIT, PREFILL)
)
_ROWS = Bridge(PREFILL_ROWS, "prefill_rows")


def decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.decode`."""
    tokens, rule = Tokens(qkv, a, b, A_log, dt_bias), Rule(scale, l2norm, lower_bound, beta_scale)
    [out] = _DECODE(
        tokens, pool, slots, rule=rule, out_dtype=None, backend=backend, deterministic=deterministic
    )
    return out, pool


def replay_decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    cache: ReplayCache,
    slots: Tensor,
    force_flush: Tensor | None = None,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, ReplayCache]:
    """`jaxgdn.replay_decode`."""
    operands = Tokens(qkv, a, b, A_log, dt_bias), *parts(cache), slots, force_flush, None
    rule = Rule(scale, l2norm, lower_bound, beta_scale)
    [out] = _REPLAY(
        *operands, rule=rule, out_dtype=None, backend=backend, deterministic=deterministic
    )
    return out, cache


def verify(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    cache: ReplayCache,
    slots: Tensor,
    cu_seqlens: Tensor,
    *,
    max_draft: int,
    parents: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, ReplayCache]:
    """`jaxgdn.verify`."""
    operands = Tokens(qkv, a, b, A_log, dt_bias), *parts(cache), slots, cu_seqlens, parents
    rule = Rule(scale, l2norm, lower_bound, beta_scale)
    [out] = _VERIFY(
        *operands, rule=rule, max_draft=max_draft, backend=backend, deterministic=deterministic
    )
    return out, cache


def commit(
    cache: ReplayCache, slots: Tensor, accepted: Tensor, *, backend: str = "auto"
) -> ReplayCache:
    """`jaxgdn.commit`."""
    _COMMIT(parts(cache)[1], slots, accepted, backend=backend)
    return cache


def prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor | ReplayCache,
    slots: Tensor,
    cu_seqlens: Tensor,
    fresh: Tensor | None = None,
    *,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    chunk_states: bool = False,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """`jaxgdn.prefill`, in place."""
    (states, ring), saves = split(pool), Saves(save_at, save_slots)
    operands = Tokens(qkv, a, b, A_log, dt_bias), states, slots, cu_seqlens, fresh, saves
    options: dict[str, Any] = {"rule": Rule(scale, l2norm, lower_bound, beta_scale)}
    options |= {"chunk_states": chunk_states, "backend": backend, "deterministic": deterministic}
    if ring and getattr(states, "dtype", None) == torch.int8:
        out, chunks = _prefill_copies(*operands, ring, options)
        return (out, pool, chunks) if chunk_states else (out, pool)
    if ring:
        _PREFILL.validate(*operands, **options)
        family = PREFILL.family(backend)
        if save_slots is not None:  # The flush empties their rings, and their states come after.
            slots = plan.written_slots(slots, save_slots, len(states))
        FLUSH_BRIDGE(
            states, ring, slots, drop_drafts=True, backend=family, deterministic=deterministic
        )
    out, chunks = _PREFILL(*operands, **options)
    return (out, pool, chunks) if chunk_states else (out, pool)


def _prefill_copies(
    tokens: Tokens,
    pool: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    fresh: Tensor | None,
    saves: Saves,
    ring: Ring,
    options: dict[str, Any],
) -> Sequence[Tensor]:
    """An 8-bit cache's rows advance as float32 copies."""
    rows = slots, cu_seqlens, fresh, saves
    _ROWS.validate(pool, ring, *rows, tokens.qkv, backend="xla", deterministic=False)
    indices = [
        x if x is None or x.dtype == torch.int32 else plan.dense_copy(x)
        for x in (slots, cu_seqlens, fresh, saves.save_slots)
    ]
    sources, own, saved, targets = stand_ins(torch, len(pool), *indices)
    choice = {x: options[x] for x in ("backend", "deterministic")}
    choice["backend"] = PREFILL.family(choice["backend"])
    [copies] = READ_BRIDGE(pool, ring, sources, **choice)
    results = _PREFILL(
        tokens, copies, own, cu_seqlens, fresh, Saves(saves.save_at, saved), **options
    )
    gradients.mark([ring.deltas], gradients.tracked([copies]))  # An int8 pool can carry no mark.
    WRITE_BRIDGE(pool, ring.cursors, targets, copies, **choice)
    FLUSH_BRIDGE(pool, ring, slots, drop_drafts=True, **choice)  # For the rows without tokens.
    return results
