"""The replay cache on tensors, and the operations on whole slots of it. All work in place."""

import dataclasses

import torch
from torch import Tensor

from interop.dlpack import dtype_name
from jaxgdn import _contracts as contracts
from jaxgdn._ops import cache as ops
from jaxgdn.torch._bridge import Bridge, describe

CACHE = " ".join(ops.FIELDS)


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
        rings = ops.ring_types(describe("pool", pool), num_key_heads, ring_length, name, kda)
        return cls(pool, *(pool.new_zeros(s, dtype=getattr(torch, d)) for s, d in rings))

    @property
    def ring_length(self) -> int:
        return self.deltas.shape[2]


def tensors_of(cache: ReplayCache) -> tuple[Tensor, ...]:
    return tuple(ops.fields(cache, ReplayCache).values())


_FLUSH = Bridge("flush", ops.FLUSH, f"{CACHE} slots")


def flush(
    cache: ReplayCache, slots: Tensor, *, backend: str = "auto", deterministic: bool = False
) -> ReplayCache:
    """`jaxgdn.flush`."""
    _FLUSH(*tensors_of(cache), slots, backend, deterministic)
    return cache


def reset(cache: ReplayCache, slots: Tensor) -> ReplayCache:
    """`jaxgdn.reset`."""
    _check(cache, slots=slots)
    clear(slots, cache.pool, cache.cursors)
    return cache


def clear(slots: Tensor, *pools: Tensor) -> None:
    if len(slots):
        any_live, (slots,) = _without_padding(pools[0], slots)
        for pool in pools:
            pool[slots] = torch.where(any_live, 0, pool[:1])


def copy_slots(cache: ReplayCache, sources: Tensor, destinations: Tensor) -> ReplayCache:
    """`jaxgdn.copy_slots`."""
    _check(cache, slots=destinations, sources=sources)
    if len(sources):
        _, (sources, destinations) = _without_padding(cache.pool, sources, destinations)
        for tensor in tensors_of(cache):
            tensor[destinations] = tensor[sources]
    return cache


def _check(cache: ReplayCache, **indices: Tensor) -> None:
    if not torch.compiler.is_compiling():
        tensors = ops.fields(cache, ReplayCache) | indices
        x = {name: describe(name, tensor, narrow=True) for name, tensor in tensors.items()}
        ops.check_slots(x)
        contracts.same_device(x)


def _without_padding(pool: Tensor, *indices: Tensor) -> tuple[Tensor, Tensor]:
    """Whether any row is live, and the rows with a live one repeated over the padding.

    With none live they all become slot 0. Unlike a mask, this needs no answer from the GPU.
    """
    rows = torch.stack([index.long() for index in indices])
    live = ((rows >= 0) & (rows < len(pool))).all(dim=0)
    stand_in = rows.index_select(1, live.int().argmax().view(1)) * live.any()
    return live.any(), torch.where(live, rows, stand_in)
