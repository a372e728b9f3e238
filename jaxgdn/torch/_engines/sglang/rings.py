"""Speculative decoding on an engine's own pool, with a ring for each running request."""

import math

import torch
from torch import Tensor

from jaxgdn._core.backends import BackendName
from jaxgdn._ops.engines.requests import ACCEPT, SETTLE, VERIFY_REQUESTS
from jaxgdn._state.cache import ring_types
from jaxgdn.torch._ops.bridges import run
from jaxgdn.torch._runtime.plan import BOUNDARY, describe
from pallas_kernels.engines.spec import RequestRing, RingOwners
from pallas_kernels.spec import Rule, Saves, Tokens


class RequestRings:
    """The records that follow the checkpoints of `pool` [layers, slots, HV, V, K].

    A round is `claim`, `verify` in each layer, and `accept`. Anything else that reads or writes a
    slot must `settle` it first. A request is a number below `requests`, and when it ends another
    may take its number, its slot or both.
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
    ) -> None:
        layers, slots, HV = pool.shape[:3]
        # Every layer's cursors then start on the boundary, and one kernel serves all layers.
        step = BOUNDARY // math.gcd(BOUNDARY, 4 * HV)
        requests = -(-requests // step) * step
        types = ring_types(describe("pool", pool[0]), H, ring_length, None, kda)
        stacked = [
            pool.new_zeros((layers, requests, *shape[1:]), dtype=getattr(torch, dtype))
            for shape, dtype in types
        ]
        owners = (pool.new_full((size,), -1, dtype=torch.int32) for size in (requests, slots))
        ring = RequestRing(*(x.flatten(0, 1) for x in stacked))
        self._all = pool.view(-1, *pool.shape[2:]), ring, RingOwners(*owners)
        self._layers = [(pool[i], RequestRing(*(x[i] for x in stacked))) for i in range(layers)]
        self.nbytes, self._backend = sum(x.nbytes for x in stacked), backend

    def claim(self, slots: Tensor, requests: Tensor) -> None:
        run(SETTLE, *self._all, slots, requests, backend=self._backend)

    def verify(
        self,
        layer: int,
        tokens: Tokens,
        slots: Tensor,
        requests: Tensor,
        cu_seqlens: Tensor,
        parents: Tensor | None,
        *,
        rule: Rule,
        max_draft: int,
    ) -> Tensor:
        operands = tokens, *self._layers[layer], slots, cu_seqlens, parents, requests
        return run(
            VERIFY_REQUESTS, *operands, rule=rule, max_draft=max_draft, backend=self._backend
        )[0]

    def accept(
        self,
        slots: Tensor,
        requests: Tensor,
        last_drafts: Tensor,
        parents: Tensor | None,
        saves: Saves | None,
    ) -> None:
        run(ACCEPT, *self._all, slots, requests, last_drafts, parents, saves, backend=self._backend)

    def settle(self, slots: Tensor) -> None:
        run(SETTLE, *self._all, slots, None, backend=self._backend)
