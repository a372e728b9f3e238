"""Verify and commit on rings that go with an engine's running requests, for the SGLang plug-in.

A slot's true state is its checkpoint, followed by the records of the request that `RingOwners`
pairs it with. `accept` and `settle` take the pool and the rings of all layers, one after another.
"""

from typing import Annotated, Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.engines import requests_reference as xla
from jaxgdn._ops.recurrent import ring_reference as xla_ring
from jaxgdn._ops.recurrent.verify import VERIFY
from pallas_kernels.engines import request_rings as kernels
from pallas_kernels.engines.spec import RequestRing, RingOwners
from pallas_kernels.ring import verify as verify_kernel
from pallas_kernels.ring.block import ring_obstacle
from pallas_kernels.spec import (
    Array,
    Offsets,
    Operand,
    Parents,
    PerRow,
    Pool,
    Ring,
    Rule,
    Saves,
    Slots,
    Tokens,
    Updated,
)

Pools = Annotated[Array, Operand("states HV V K", memory="vectors", role="states")]


def _verify(
    tokens: Tokens,
    pool: Updated[Pool],
    ring: Updated[RequestRing],
    slots: Slots,
    cu_seqlens: Offsets,
    parents: Parents | None,
    requests: PerRow,
    *,
    rule: Rule,
    max_draft: int,
) -> tuple[Result]:
    """`verify`, in one layer. `settle` must have given the `requests` to these `slots`."""
    operands = tokens, pool, Ring(*ring), slots, cu_seqlens, parents
    return VERIFY.contract(*operands, rule=rule, max_draft=max_draft)  # type: ignore[return-value]


def _accept(
    pool: Updated[Pools],
    ring: Updated[RequestRing],
    owners: Updated[RingOwners],
    slots: Slots,
    requests: PerRow,
    last_drafts: PerRow,
    parents: Parents | None,
    saves: Saves | None,
) -> tuple[()]:
    """Commits the drafts from a root down to `last_drafts`, or none where that is negative.

    A draft that was not verified makes the state NaN.
    The true state after draft `save_at` on that path, unless it is -1, goes to `save_slots`.
    """
    contracts.saves(saves)
    return _stacked(pool, ring, owners)


def _settle(
    pool: Updated[Pools],
    ring: Updated[RequestRing],
    owners: RingOwners,
    slots: Slots,
    requests: PerRow | None,
) -> tuple[()]:
    """Makes the checkpoints in `slots` true states. A slot may be named twice.

    With `requests`, it instead empties those of their rings that do not follow these slots, into
    the slots that they do follow.
    """
    return _stacked(pool, ring, owners)


def _stacked(pool: Array, ring: RequestRing, owners: RingOwners) -> tuple[()]:
    layers = pool.shape[0] // owners.request_of.size
    for x, table in ((pool, owners.request_of), (ring.deltas, owners.slot_of)):
        contracts.shape(x, (layers * table.size, *x.shape[1:]), f"{layers} layers")
    return ()


def _on_a_ring(function: Any) -> Any:
    """`function`, which takes a `Ring`."""

    def call(tokens: Tokens, pool: Array, ring: RequestRing, *rest: Any, **named: Any) -> Any:
        return function(tokens, pool, Ring(*ring), *rest, **named)

    return call


def _obstacle(ring: RequestRing, **more: Any) -> str | None:
    return ring_obstacle(ring=Ring(*ring), **more)


def _verify_obstacle(ring: RequestRing, **more: Any) -> str | None:
    return verify_kernel.obstacle(ring=Ring(*ring), **more)


VERIFY_REQUESTS = Operation(
    "verify_requests",
    _verify,
    *backends.mosaic(
        _on_a_ring(verify_kernel.verify), needs=backends.TENSOR_CORES, obstacle=_verify_obstacle
    ),
    backends.xla(_on_a_ring(xla_ring.verify)),
)
ACCEPT = Operation(
    "accept",
    _accept,
    *backends.mosaic(kernels.accept, needs=backends.TENSOR_CORES, obstacle=_obstacle),
    backends.xla(xla.accept),
)
SETTLE = Operation(
    "settle",
    _settle,
    *backends.mosaic(kernels.settle, needs=backends.TENSOR_CORES, obstacle=_obstacle),
    backends.xla(xla.settle),
)
