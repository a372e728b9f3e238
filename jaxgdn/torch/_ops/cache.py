"""The replay cache on tensors, and the operations on whole slots of it. Changes are in place."""

import importlib.util

import torch
from torch import Tensor

from interop import gradients
from interop.dlpack import dtype_name
from interop.interrupts import uninterrupted
from jaxgdn._core.backends import BackendName
from jaxgdn._ops.recurrent.replay import FLUSH
from jaxgdn._ops.recurrent.slots import COPY, RESET
from jaxgdn._ops.recurrent.states import READ, WRITE
from jaxgdn._state import cache as state
from jaxgdn.torch._ops import bridges
from jaxgdn.torch._runtime import plan
from jaxgdn.torch._runtime.plan import describe
from pallas_kernels.spec import Ring

#: The slots that `create` compresses at once. Without a kernel, each call copies its rows.
PIECE = 8


class ReplayCache(state.Cache):
    """`jaxgdn.ReplayCache` with tensors. `pool` is the caller's own, unless the cache is 8-bit."""

    @classmethod
    def create(
        cls,
        pool: Tensor,
        *,
        num_key_heads: int,
        ring_length: int = 16,
        ring_dtype: torch.dtype | None = None,
        kda: bool = False,
        checkpoint_dtype: str | torch.dtype | None = None,
    ) -> "ReplayCache":
        name = None if ring_dtype is None else dtype_name(ring_dtype)
        states, compressed = describe("pool", pool), state.wants_int8(checkpoint_dtype)
        rings = state.ring_types(states, num_key_heads, ring_length, name, kda, compressed)
        ring = Ring(*plan.allocate(rings, pool.device, torch.zeros))
        if not compressed:
            return cls(pool, *ring)
        [heads] = plan.allocate([state.compressed_type(states)], pool.device, torch.zeros)
        slots = torch.arange(len(pool), dtype=torch.int32, device=pool.device)
        for first in range(0, len(pool), PIECE):
            piece = slice(first, first + PIECE)
            bridges.run(
                WRITE, heads, ring.cursors, slots[piece].clone(), pool[piece], backend="auto"
            )
        gradients.mark([ring.deltas], gradients.tracked([pool]))  # An int8 pool can carry no mark.
        return cls(heads, *ring)


def read_states(
    cache: ReplayCache | Tensor, slots: Tensor, *, backend: BackendName = "auto"
) -> Tensor:
    """`jaxgdn.read_states`."""
    pool, ring = state.split(cache, ReplayCache)
    bridges.validate(RESET, pool, ring, None, slots, backend="xla")
    FLUSH.family(backend)
    if pool.dtype == torch.int8:
        return bridges.run(READ, pool, ring, slots, backend=backend)[0]
    inside = slots.long().clamp(0, len(pool) - 1)
    live = inside == slots.long()
    states = pool[inside].float().masked_fill_(~live[:, None, None, None], 0)
    if ring and len(slots):
        rows = torch.where(live, torch.arange(len(slots), device=slots.device), -1).int()
        own = Ring(*(x[inside] for x in ring))
        bridges.run(FLUSH, states, own, rows, backend=backend)
    return states


def reset(cache: ReplayCache, slots: Tensor) -> ReplayCache:
    """`jaxgdn.reset`."""
    pool, ring = state.parts(cache, ReplayCache)
    bridges.validate(RESET, pool, ring, None, slots, backend="xla")
    held = [pool, ring.cursors]
    zeros = [x.new_zeros(x.shape[1:]).expand(len(slots), *x.shape[1:]) for x in held]
    _put(held, slots.long(), zeros)
    return cache


def copy_slots(cache: ReplayCache, sources: Tensor, destinations: Tensor) -> ReplayCache:
    """`jaxgdn.copy_slots`."""
    pool, ring = state.parts(cache, ReplayCache)
    bridges.validate(COPY, pool, ring, None, None, sources, destinations, backend="xla")
    inside = sources.long().clamp(0, len(pool) - 1)
    slots = torch.where(inside == sources.long(), destinations.long(), -1)
    _put([pool, *ring], slots, [x.detach()[inside] for x in (pool, *ring)])
    return cache


def _put(pools: list[Tensor], slots: Tensor, rows: list[Tensor]) -> None:
    gradients.mark(pools, gradients.tracked(pools))
    _put_all([x.detach() for x in pools], slots, rows)


@torch.library.custom_op("jaxgdn::put_slots", mutates_args=["pools"])
def _put_all(pools: list[Tensor], slots: Tensor, rows: list[Tensor]) -> None:
    with uninterrupted():
        for pool, own in zip(pools, rows, strict=True):
            _put_rows(pool, slots, own)


def _put_rows(pool: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Sets `pool[slots]` where a slot is in the pool. No other slot is written, even with itself.

    Another stream may be using it.
    """
    live = (slots >= 0) & (slots < len(pool))
    dense = pool[0].is_contiguous() and rows[:1].is_contiguous()
    if pool.is_cuda and dense and len(slots) and importlib.util.find_spec("triton"):
        kernels, width = importlib.import_module("pallas_kernels.triton.slots"), pool[0].numel()
        grid = (len(slots) * -(-width // kernels.BLOCK),)
        sizes = rows.stride(0), pool.stride(0), width, kernels.BLOCK
        with torch.cuda.device(pool.device):
            kernels.put[grid](pool, torch.where(live, slots, -1), rows, *sizes)
    else:  # A mask waits for the GPU, so a CUDA graph cannot capture this.
        with torch.inference_mode():
            pool[slots[live]] = rows[live]
