"""Replay and speculation on an engine's own pool, with a ring for each running request."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from jaxgdn._core.backends import BackendName
from jaxgdn._core.operation import Operation
from jaxgdn._ops.engines import requests as ops
from jaxgdn._state.cache import ring_types
from jaxgdn.torch._ops.bridges import run
from jaxgdn.torch._runtime.plan import BOUNDARY, describe
from pallas_kernels.engines.spec import RequestRing, RingOwners, Running
from pallas_kernels.spec import Compressed, ConvAndNorm, Saves, Tokens

#: The most blocks that share the heads of a layer when states move.
KEEPERS = 8


class RequestRings:
    """The records that follow the checkpoints of `pool` [layers, slots, HV, V, K].

    A step is `claim`, and then `decode` in each layer, or `verify` in each and one `accept`.
    Anything else that reads a slot must `settle` it first, and what only writes one must `forget`
    it. A request is a number below `requests`, and when it ends another may take its number, its
    slot or both.

    Args:
      compressed: Whether running requests keep their checkpoints in 8 bits, outside the pool.
      region: All but the small tables are allocated in it. They may lose their contents while no
        request runs, because a slot is written, and so forgotten, before it is used again.
    """

    def __init__(
        self,
        pool: Tensor,
        requests: int,
        *,
        H: int,
        kda: bool,
        ring_length: int,
        backend: BackendName,
        compressed: bool = False,
        region: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        layers, slots, HV, V, K = pool.shape
        # Every layer's cursors then start on the boundary, and one kernel serves all layers.
        step = BOUNDARY // math.gcd(BOUNDARY, 4 * HV)
        requests = -(-requests // step) * step

        def stack(shape: tuple[int, ...], dtype: str) -> Tensor:
            return pool.new_zeros((layers, requests, *shape[1:]), dtype=getattr(torch, dtype))

        types = ring_types(describe("pool", pool[0]), H, ring_length, None, kda, compressed)
        with region():
            ring = [stack(*x) for x in types]
            small = [stack((0, HV, Compressed(V, K).height, K), "int8")] if compressed else []
        tables = [
            pool.new_full((layers, math.gcd(HV, KEEPERS), size), -1, dtype=torch.int32)
            for size in (requests, slots)
        ]
        running = Running(pool.view(-1, HV, V, K), small[0].flatten(0, 1) if small else None)
        self._all = running, RequestRing(*(x.flatten(0, 1) for x in ring)), RingOwners(*tables)
        self._layers = [
            (checkpoints, RequestRing(*own))
            for checkpoints, *own in zip(*(small or [pool]), *ring, strict=True)
        ]
        self.nbytes = sum(x.nbytes for x in (*ring, *small, *tables))
        self.compressed, self._backend = compressed, backend

    def claim(self, slots: Tensor, requests: Tensor) -> Tensor:
        """Returns the `requests` that `decode` and `verify` take."""
        return self._run(ops.CLAIM, *self._all, slots, requests)

    def decode(
        self,
        layer: int,
        tokens: Tokens,
        around: ConvAndNorm,
        slots: Tensor,
        requests: Tensor,
        **options: Any,
    ) -> Tensor:
        rows = requests if self.compressed else slots, requests, slots
        return self._run(
            ops.DECODE_REQUESTS, tokens, around, *self._layers[layer], *rows, **options
        )

    def verify(
        self,
        layer: int,
        tokens: Tokens,
        slots: Tensor,
        requests: Tensor,
        cu_seqlens: Tensor,
        parents: Tensor | None,
        **options: Any,
    ) -> Tensor:
        rows = requests if self.compressed else slots, cu_seqlens, parents, requests
        return self._run(ops.VERIFY_REQUESTS, tokens, *self._layers[layer], *rows, **options)

    def accept(
        self, slots: Tensor, last_drafts: Tensor, parents: Tensor | None, saves: Saves | None
    ) -> None:
        self._run(ops.ACCEPT, *self._all, slots, last_drafts, parents, saves)

    def save(self, slots: Tensor, save_slots: Tensor) -> None:
        """Follows a plain copy between these slots."""
        self._run(ops.SAVE, *self._all, slots, save_slots)

    def settle(self, slots: Tensor) -> None:
        self._run(ops.SETTLE, *self._all, slots, keep=True)

    def forget(self, slots: Tensor) -> None:
        self._run(ops.SETTLE, *self._all, slots, keep=False)

    def _run(self, operation: Operation, *operands: Any, **options: Any) -> Tensor:
        return run(operation, *operands, **options, backend=self._backend)[0]
