"""Between plain states and an 8-bit cache, which has no states for a prefill to work on."""

from typing import Annotated

from jaxgdn._core import backends
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.recurrent import ring_reference as xla_ring
from jaxgdn._ops.recurrent import slots_reference as xla_slots
from jaxgdn._ops.recurrent.ring_checks import check_ring, cursors_in_range
from jaxgdn._ops.recurrent.rowwise import rowwise
from pallas_kernels.ring import states as kernels
from pallas_kernels.ring.limits import ring_obstacle
from pallas_kernels.spec import Array, Cursors, Operand, Ring, Slots, Updated, state_shape

CompressedPool = Annotated[Array, Operand("slots HV V K", ("int8",), "vectors", role="states")]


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
    backends.xla(xla_ring.read_states, deterministically=rowwise),
    faults=(cursors_in_range,),
)
WRITE = Operation(
    "write_states",
    _write,
    *backends.mosaic(kernels.write, obstacle=kernels.obstacle),
    backends.xla(xla_slots.write_states),
    faults=faults.OF_ROWS,
)
