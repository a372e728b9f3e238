"""The rows of a step that decodes some sequences and prefills others."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg
from jaxgdn._core.operands import INT32_MAX, as_array, as_int32
from jaxgdn._ops import faults
from pallas_kernels.spec import INDICES


def count_rows(name: str, slots: Any) -> int:
    if not isinstance(slots, list | tuple):
        contracts.shape(Arg.of(name, slots), (None,), "[rows]")
    return len(slots)


def offsets_after(count: int, cu_seqlens: Any) -> Any:
    """Offsets that start among the first `count` tokens, moved to count from the end of those.

    Offsets on the host stay there, to be checked.
    """
    if not count or not count_rows("cu_seqlens", cu_seqlens):
        return cu_seqlens
    offsets = as_array(cu_seqlens)
    contracts.dtype(Arg.of("cu_seqlens", offsets), INDICES)
    offsets = as_int32(offsets)
    xp: Any = np if isinstance(offsets, np.ndarray) else jnp
    place = xp.arange(len(offsets))
    used = place <= xp.where(offsets > 0, place, -1).max()  # Zeros at the end are padding.
    moves = used & (offsets >= 0) & (offsets[0] < count)
    return xp.where(moves, offsets.clip(max=INT32_MAX - count) + count, offsets)


def check_apart(slot_count: int, decode_slots: Any, *others: Any) -> None:
    """No slot that decodes is among the `others`, as far as the host can see."""
    slots, *rest = map(as_array, (decode_slots, *others))
    for other in rest:
        if isinstance(slots, np.ndarray) and isinstance(other, np.ndarray):
            used = (slots >= 0) & (slots < slot_count) & np.isin(slots, other)
            message = "`decode_slots` holds {value} in row {row}, which a prompt uses too"
            faults.forbid(used, message, slots)
