"""The stored formats of a cache: its cursors, and its 8-bit states."""

import math
from typing import NamedTuple

from pallas_kernels.spec.operands import Array

#: In a `Compressed` head's scale, the share of a column's energy that counts whatever `left` and
#: `right` leave of it. That difference is too inexact to count alone.
LEAST_ENERGY = 2.0**-12
#: The steps of power iteration that find `left` for a state that has none yet.
POWER_STEPS = 2
#: Added to what is divided by, so that zeros stay zeros.
TINY = 1e-36
#: The fields of `cursors[slot, value head]` in a ring: the committed records, the drafts that
#: await a commit, and the ring entry of the first draft.
LENGTH, DRAFTS, DRAFT_START = range(3)
#: From this bit on, DRAFT_START also counts a tree's drafts from the first one that does not follow
#: its neighbour. A commit by count must stop before those.
BRANCH_BIT = 16


class Compressed(NamedTuple):
    """A head's 8-bit checkpoint. With strips of 32 columns, its state is

        S[v, k] = (codes[v, k] steps[v, strip of k] + left[v] right[k]) scales[k]

    The product of `left` and `right` is about the state's largest component, which would otherwise
    set the size of every step. Decay changes only the float32 `scales`, so it cannot stall.

    This is a stored format. A pool is int8 [slots, HV, height, K], and a head's bytes are these,
    little-endian and followed by zeros. All zeros is a state of zero.

        codes     int8 [strips, V, strip]
        columns   float32 [2, K]: `scales`, and then `right`
        rows      bfloat16 [V, strips + 1]: a row's `steps`, and then its `left`
    """

    V: int
    K: int

    @property
    def strip(self) -> int:
        return math.gcd(self.K, 32)

    @property
    def strips(self) -> int:
        return self.K // self.strip

    @property
    def ends(self) -> tuple[int, int, int]:
        """The bytes at which the codes, the columns and the rows end."""
        codes = self.V * self.K
        return codes, codes + 8 * self.K, codes + 8 * self.K + 2 * self.V * (self.strips + 1)

    @property
    def height(self) -> int:
        return -(-self.ends[-1] // self.K)


def is_compressed(pool: Array) -> bool:
    return pool.dtype == "int8"


def state_shape(pool: Array) -> tuple[int, ...]:
    """[slots, HV, V, K], whatever the pool's format."""
    if not is_compressed(pool):
        return pool.shape
    *leading, height, K = pool.shape
    return *leading, (height - 8) * K // (K + 2 * Compressed(0, K).strips + 2), K
