"""Between plain states and an 8-bit cache, which has no states for a prefill to work on."""

from typing import Annotated, Any

from jaxgdn._core import backends
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.recurrent import ring_reference as xla_ring
from jaxgdn._ops.recurrent import slots_reference as xla_slots
from jaxgdn._state.cache import check_ring
from pallas_kernels.ring import states as kernels
from pallas_kernels.ring.block import ring_obstacle
from pallas_kernels.spec import Array, Cursors, Operand, Ring, Slots, Updated, state_shape

CompressedPool = Annotated[Array, Operand("slots HV V K", ("int8",), "vectors")]


def _read(pool: CompressedPool, ring: Ring, slots: Slots) -> tuple[Result]:
    check_ring(ring)
    return (Result((slots.size, *state_shape(pool)[1:]), "float32"),)


def _write(
    pool: Updated[CompressedPool],
    cursors: Updated[Cursors],
    slots: Slots,
    states: Annotated[Array, Operand("rows HV V K", memory="vectors")],
) -> tuple[()]:
    return ()


READ = Operation(
    "read_states",
    _read,
    *backends.mosaic(kernels.read, needs=backends.TENSOR_CORES, obstacle=ring_obstacle),
    backends.xla(xla_ring.read_states, rowwise=True),
)
WRITE = Operation(
    "write_states",
    _write,
    *backends.mosaic(kernels.write, obstacle=kernels.obstacle),
    backends.xla(xla_slots.write_states),
    faults=faults.OF_ROWS,
)


def stand_ins(
    xp: Any, count: int, slots: Array, cu_seqlens: Array, fresh: Array, save_slots: Array
) -> tuple[Array, Array, Array, Array]:
    """The slots of a prefill that runs on copies. `xp` is JAX's NumPy or torch.

    Row n has state n of the copies, and saves to state n after all those. `count` is the number of
    real slots, and all indices are int32.

    Returns:
      The real slot that each copy is read from, the rows' slots and save slots among the copies,
      and the real slot that each copy is written to. A row that changes nothing is not written,
      since that would round it again.
    """
    live = (slots >= 0) & (slots < count)
    rows = xp.cumsum(xp.ones_like(slots), 0, dtype=slots.dtype) - 1
    sources, changes = slots, (cu_seqlens[1:] != cu_seqlens[:-1]) & (cu_seqlens[1:] > 0)
    if fresh is not None:
        sources, changes = xp.where(fresh != 0, -1, slots), changes | (fresh != 0)
    own, targets = xp.where(live, rows, -1), xp.where(changes, slots, -1)
    if save_slots is None:
        return sources, own, None, targets
    saving = live & (save_slots >= 0) & (save_slots < count)
    apart = save_slots != slots  # Otherwise the prefill must see the mistake too.
    saved = xp.where(saving, xp.where(apart, rows + len(slots), rows), -1)
    targets = [xp.where(apart, targets, slots), xp.where(saving & apart, save_slots, -1)]
    return xp.concatenate([sources, xp.full_like(slots, -1)]), own, saved, xp.concatenate(targets)
