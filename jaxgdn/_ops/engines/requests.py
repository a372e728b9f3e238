"""Decode, verify and commit on rings that go with an engine's running requests.

A request follows at most one slot, as `RingOwners` says. The slot's true state is then a checkpoint
and the request's records. The checkpoint is in the slot itself, or else kept in 8 bits by request.
`decode` and `verify` work in one layer, and the others in all.
"""

from typing import Annotated, Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.engines import requests_reference as xla
from jaxgdn._ops.layer.api import FUSED
from jaxgdn._ops.recurrent import ring_reference as xla_ring
from jaxgdn._ops.recurrent.verify import VERIFY
from pallas_kernels.decode import fused
from pallas_kernels.engines import accept, keepers
from pallas_kernels.engines.spec import RequestRing, RingOwners, Running
from pallas_kernels.ring import verify
from pallas_kernels.ring.limits import ring_obstacle
from pallas_kernels.ring.replay import replay_decode
from pallas_kernels.spec import (
    FLOATS,
    INDICES,
    Array,
    Checkpoints,
    ConvAndNorm,
    GatedNorm,
    Offsets,
    Operand,
    Parents,
    PerRow,
    Ring,
    Rule,
    Saves,
    Slots,
    Tokens,
    TokenSlots,
    Updated,
)

#: Unlike `Checkpoints`, it need not have as many slots as the conv's state.
States = Annotated[Array, Operand("states HV V K", ("int8", *FLOATS), "vectors", role="states")]
PerToken = Annotated[Array, Operand("tokens", INDICES)]


def _decode(
    tokens: Tokens,
    around: ConvAndNorm,
    pool: Updated[States],
    ring: Updated[RequestRing],
    slots: PerToken,
    requests: PerToken,
    conv_slots: TokenSlots,
    *,
    rule: Rule,
    norm: GatedNorm | None,
) -> tuple[Result]:
    """`fused_decode`, after `claim`. A row has a place each in the pool, rings and conv's state."""
    operands = tokens, around, pool, ring, slots, None, None
    return FUSED.contract(*operands, rule=rule, norm=norm)  # type: ignore[return-value]


def _verify(
    tokens: Tokens,
    pool: Updated[Checkpoints],
    ring: Updated[RequestRing],
    slots: Slots,
    cu_seqlens: Offsets,
    parents: Parents | None,
    requests: PerRow,
    *,
    rule: Rule,
    max_draft: int,
) -> tuple[Result]:
    """`verify`, after `claim`."""
    operands = tokens, pool, ring, slots, cu_seqlens, parents
    return VERIFY.contract(*operands, rule=rule, max_draft=max_draft)  # type: ignore[return-value]


def _claim(
    running: Updated[Running],
    ring: Updated[RequestRing],
    owners: Updated[RingOwners],
    slots: Slots,
    requests: PerRow,
) -> tuple[Result]:
    """Has the requests follow these slots. A slot that one of them leaves is settled.

    Returns the requests, with -1 for padding.
    """
    _check_layers(running, ring, owners)
    return (Result(slots.shape, "int32"),)


def _settle(
    running: Updated[Running],
    ring: Updated[RequestRing],
    owners: Updated[RingOwners],
    slots: Slots,
    *,
    keep: bool,
) -> tuple[()]:
    """Parts the slots from their requests. With `keep`, each then holds its true state."""
    return _check_layers(running, ring, owners)


def _save(
    running: Updated[Running],
    ring: Updated[RequestRing],
    owners: Updated[RingOwners],
    slots: Slots,
    save_slots: PerRow,
) -> tuple[()]:
    """Follows a plain copy from `slots` to `save_slots`, and makes the copies true states."""
    return _check_layers(running, ring, owners)


def _accept(
    running: Updated[Running],
    ring: Updated[RequestRing],
    owners: Updated[RingOwners],
    slots: Slots,
    last_drafts: PerRow,
    parents: Parents | None,
    saves: Saves | None,
) -> tuple[()]:
    """Commits the drafts from a root down to `last_drafts`, or none where that is negative.

    A draft that was not verified makes the state NaN.
    The true state after draft `save_at` on that path, unless it is -1, goes to `save_slots`.
    """
    contracts.saves(saves)
    return _check_layers(running, ring, owners)


def _check_layers(running: Running, ring: RequestRing, owners: RingOwners) -> tuple[()]:
    layers, copies, _ = owners.slot_of.shape
    for x, table in ((running.pool, owners.request_of), (ring.deltas, owners.slot_of)):
        contracts.shape(x, (layers * table.shape[2], *x.shape[1:]), f"{layers} layers")
    message = f"the {copies} copies of `slot_of` must divide the value heads"
    contracts.require(running.pool.shape[1] % copies == 0, message)
    return ()


def _decode_kernel(
    tokens: Tokens, around: ConvAndNorm, pool: Array, ring: Ring, *rows: Array, **options: Any
) -> tuple[Array, ...]:
    slots, requests, conv_slots = rows
    options |= {"around": around, "requests": requests, "conv_slots": conv_slots}
    return replay_decode(tokens, pool, ring, slots, None, **options)


def _in_all_layers(contract: Any, kernel: Any, reference: Any) -> Operation:
    def obstacle(running: Running, ring: RequestRing, **more: Any) -> str | None:
        return ring_obstacle(running.compressed or running.pool, ring, **more)

    kernels = backends.mosaic(kernel, needs=backends.TENSOR_CORES, obstacle=obstacle)
    return Operation(kernel.__name__, contract, *kernels, backends.xla(reference))


DECODE_REQUESTS = Operation(
    "decode_requests",
    _decode,
    *backends.mosaic(_decode_kernel, needs=backends.TENSOR_CORES, obstacle=fused.obstacle),
    backends.xla(xla.decode),
)
VERIFY_REQUESTS = Operation(
    "verify_requests",
    _verify,
    *backends.mosaic(verify.verify, needs=backends.TENSOR_CORES, obstacle=verify.obstacle),
    backends.xla(xla_ring.verify),
)
CLAIM = _in_all_layers(_claim, keepers.claim, xla.claim)
SETTLE = _in_all_layers(_settle, keepers.settle, xla.settle)
SAVE = _in_all_layers(_save, keepers.save, xla.save)
ACCEPT = _in_all_layers(_accept, accept.accept, xla.accept)
