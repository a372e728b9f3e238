"""Flush: makes the checkpoints of a cache true states."""

import jax

from jaxgdn._core import backends
from jaxgdn._core.operation import Operation
from jaxgdn._ops.recurrent import ring_reference as xla
from jaxgdn._state.cache import RING_FAULTS, ReplayCache, check_ring, join, parts
from pallas_kernels.ring import replay
from pallas_kernels.ring.block import ring_obstacle
from pallas_kernels.spec import Checkpoints, Ring, Slots, Updated


def _contract(
    pool: Updated[Checkpoints], ring: Updated[Ring], slots: Slots, *, drop_drafts: bool
) -> tuple[()]:
    check_ring(ring)
    return ()


FLUSH = Operation(
    "flush",
    _contract,
    *backends.mosaic(replay.flush, needs=backends.TENSOR_CORES, obstacle=ring_obstacle),
    backends.xla(xla.flush, rowwise=True),
    faults=RING_FAULTS,
)


def flush(
    cache: ReplayCache, slots: jax.Array, *, backend: str = "auto", deterministic: bool = False
) -> ReplayCache:
    """Folds the committed records of `slots` into their checkpoints.

    Afterwards `cache.pool[slots]` is their true state. Drafts can still be committed.
    """
    new = FLUSH(
        *parts(cache), slots, drop_drafts=False, backend=backend, deterministic=deterministic
    )
    return join(*new)
