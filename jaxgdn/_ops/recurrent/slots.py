"""Empties, fills and copies whole slots, of a pool, of a cache and of a layer's conv."""

from typing import Annotated

import jax

from jaxgdn._core import backends, contracts, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.recurrent import slots_reference as xla
from jaxgdn._ops.recurrent.ring_checks import check_ring
from jaxgdn._state.cache import ReplayCache, join, parts
from pallas_kernels.spec import (
    Array,
    Checkpoints,
    ConvDrafts,
    ConvState,
    Operand,
    PerRow,
    Ring,
    Slots,
    Updated,
)


def _reset(
    pool: Updated[Checkpoints],
    ring: Updated[Ring] | None,
    conv: Updated[ConvState] | None,
    slots: Slots,
) -> tuple[()]:
    contracts.as_states(pool, compressible=bool(ring))
    if ring:
        check_ring(ring)
    return ()


def _put(
    pool: Updated[Checkpoints],
    ring: Updated[Ring] | None,
    conv: Updated[ConvState],
    slots: Slots,
    taken_recurrent: Annotated[Array, Operand("rows HV V K")],
    taken_conv: Annotated[Array, Operand("rows C W-1")],
    taken_checkpoints: Annotated[Array, Operand("rows HV height K", ("int8",))] | None,
) -> tuple[()]:
    return _reset(pool, ring, conv, slots)


def _copy(
    pool: Updated[Checkpoints],
    ring: Updated[Ring] | None,
    conv: Updated[ConvState] | None,
    conv_drafts: Updated[ConvDrafts] | None,
    sources: PerRow,
    destinations: Slots,
) -> tuple[()]:
    return _reset(pool, ring, conv, destinations)


RESET = Operation("reset", _reset, backends.xla(xla.reset))
PUT = Operation("put", _put, backends.xla(xla.fill), faults=faults.OF_ROWS)
COPY = Operation("copy_slots", _copy, backends.xla(xla.copy), faults=faults.OF_ROWS)


def reset(cache: ReplayCache, slots: jax.Array, *, backend: BackendName = "auto") -> ReplayCache:
    """Empties `slots` for new sequences: a zero state and no records."""
    return join(*from_jax.run(RESET, *parts(cache), None, slots, backend=_plain(backend))[:2])


def copy_slots(
    cache: ReplayCache,
    sources: jax.Array,
    destinations: jax.Array,
    *,
    backend: BackendName = "auto",
) -> ReplayCache:
    """Copies slots with their pending records and drafts, as prefix caching needs.

    All sources are read before any destination is written. A pair with padding on either side
    is skipped.
    """
    new = from_jax.run(
        COPY, *parts(cache), None, None, sources, destinations, backend=_plain(backend)
    )
    return join(*new[:2])


def _plain(backend: BackendName) -> BackendName:
    """Moving whole slots is one XLA scatter under every backend. An unknown name is refused."""
    return "xla" if backend in ("auto", *backends.FAMILIES) else backend
