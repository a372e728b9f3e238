"""The rules that every operation on a ring shares."""

import numpy as np

from jaxgdn._core import contracts
from jaxgdn._core.debug import Check
from jaxgdn._ops import faults
from pallas_kernels.spec import BRANCH_BIT, LENGTH, Ring


def check_ring(ring: Ring, H: int | None = None) -> None:
    """What the declarations leave open. H is that of the call's tokens."""
    keys = ring.keys
    contracts.shape(keys, (None, H, None, None), "[slots, H, L, K]")
    contracts.head_groups(keys.shape[1], ring.deltas.shape[1], f"`{keys.name}` is {keys.shape}")
    message = f"a ring must have fewer than {1 << BRANCH_BIT} records, got {ring.length}"
    contracts.require(ring.length < 1 << BRANCH_BIT, message)
    contracts.dtype(ring.log_decays, ("float32",), ValueError)


@Check
def cursors_in_range(cursors: np.ndarray, live: np.ndarray, sizes: faults.Sizes) -> None:
    if "L" in sizes:  # The conv's commit sees no ring.
        _in_range("the cache's cursor", cursors[:, 0, LENGTH], live, sizes["L"], sizes["L"])


@Check
def _write_pos(write_pos: np.ndarray, live: np.ndarray, sizes: faults.Sizes) -> None:
    _in_range("`write_pos`", write_pos, live, sizes["L"] - 1, sizes["L"])


def _in_range(name: str, count: np.ndarray, live: np.ndarray, most: int, length: int) -> None:
    message = f"{name} is out of range: {{value}} in row {{row}}, for a ring of {length}"
    faults.forbid(live & ((count < 0) | (count > most)), message, count)


RING_FAULTS = *faults.OF_ROWS, cursors_in_range, _write_pos
