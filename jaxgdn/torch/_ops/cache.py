"""The replay cache on tensors, and the operations on whole slots of it. All work in place."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from interop.dlpack import dtype_name
from jaxgdn._core import contracts
from jaxgdn._core.operation import Operation
from jaxgdn._ops.flush import FLUSH
from jaxgdn._state import cache as state
from jaxgdn._state.slots import COPY, RESET
from jaxgdn.torch._runtime.bridge import Bridge
from jaxgdn.torch._runtime.plan import describe
from pallas_kernels.spec import Ring


@dataclasses.dataclass(frozen=True)
class ReplayCache:
    """`jaxgdn.ReplayCache` with tensors. `pool` is the caller's own tensor, not a copy."""

    pool: Tensor
    deltas: Tensor
    keys: Tensor
    log_decays: Tensor
    cursors: Tensor

    @classmethod
    def create(
        cls,
        pool: Tensor,
        *,
        num_key_heads: int,
        ring_length: int = 16,
        ring_dtype: torch.dtype | None = None,
        kda: bool = False,
    ) -> "ReplayCache":
        name = None if ring_dtype is None else dtype_name(ring_dtype)
        rings = state.ring_types(describe("pool", pool), num_key_heads, ring_length, name, kda)
        return cls(pool, *(pool.new_zeros(s, dtype=getattr(torch, d)) for s, d in rings))

    @property
    def ring_length(self) -> int:
        return self.deltas.shape[2]


def parts(cache: ReplayCache) -> tuple[Tensor, Ring]:
    return state.parts(cache, ReplayCache)


def split(held: Tensor | ReplayCache) -> tuple[Tensor, Ring | None]:
    return state.split(held, ReplayCache)


FLUSH_BRIDGE = Bridge(FLUSH)


def flush(
    cache: ReplayCache, slots: Tensor, *, backend: str = "auto", deterministic: bool = False
) -> ReplayCache:
    """`jaxgdn.flush`."""
    FLUSH_BRIDGE(
        *parts(cache), slots, drop_drafts=False, backend=backend, deterministic=deterministic
    )
    return cache


def reset(cache: ReplayCache, slots: Tensor) -> ReplayCache:
    """`jaxgdn.reset`."""
    _check(RESET, *parts(cache), None, slots)
    if len(slots):
        any_live, (slots,) = _without_padding(cache.pool, slots)
        for pool in (cache.pool, cache.cursors):
            pool[slots] = torch.where(any_live, 0, pool[:1])
    return cache


def copy_slots(cache: ReplayCache, sources: Tensor, destinations: Tensor) -> ReplayCache:
    """`jaxgdn.copy_slots`."""
    pool, ring = parts(cache)
    _check(COPY, pool, ring, None, None, sources, destinations)
    if len(sources):
        _, (sources, destinations) = _without_padding(cache.pool, sources, destinations)
        for tensor in (pool, *ring):
            tensor[destinations] = tensor[sources]
    return cache


def _check(operation: Operation, *operands: Any) -> None:
    if not torch.compiler.is_compiling():
        given = zip(
            operation.signature.operands, operation.signature.flatten(operands, {}), strict=True
        )
        args = [None if x is None and f.optional else describe(f.name, x) for f, x in given]
        contracts.same_device(args)
        operation.check(args, ())


def _without_padding(pool: Tensor, *indices: Tensor) -> tuple[Tensor, Tensor]:
    """Whether any row is live, and the rows with a live one repeated over the padding.

    With none live they all become slot 0. Unlike a mask, this needs no answer from the GPU.
    """
    rows = torch.stack([index.long() for index in indices])
    live = ((rows >= 0) & (rows < len(pool))).all(dim=0)
    stand_in = rows.index_select(1, live.int().argmax().view(1)) * live.any()
    return live.any(), torch.where(live, rows, stand_in)
