"""Who norms the output of `scan`, where no block has a whole row of it.

A scanning block of three warpgroups has one to spare, which takes turns with those of its
neighbours. Otherwise more blocks come after the scanning ones, and run on the SMs that are idle.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.launch import Count, unravel, warpgroup
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.prefill.problem import Problem

#: Blocks for each head, where the followers have their own. The early pieces then soon make room.
PIECES = 4
LAG = 1


class Share(NamedTuple):
    """Every `step`th chunk from the `first`, in one of the `pieces` of a head of a sequence."""

    exists: jax.Array | bool
    probe: jax.Array
    head: jax.Array
    piece: jax.Array
    pieces: int
    first: jax.Array
    step: int


@dataclasses.dataclass(frozen=True)
class Followers:
    problem: Problem
    warpgroups: int

    @classmethod
    def of(cls, problem: Problem, warpgroups: int) -> "Followers | None":
        return cls(problem, warpgroups) if problem.norm else None

    @property
    def beside(self) -> bool:
        """Whether they are warpgroups of the scanning blocks."""
        return self.warpgroups > 2

    @property
    def lag(self) -> int:
        """How many blocks after a band its follower lies, so that it awaits no later block.

        In the interpreter it cannot await its own either.
        """
        return (self.problem.bands - 1) * LAG + interpreting() if self.beside else 0

    def blocks(self, probes: int) -> int:
        """Those after the scanning ones."""
        return self.lag * (probes > 0) if self.beside else probes * PIECES * self.problem.heads.HV

    def share(self, block: jax.Array, probes: Count) -> tuple[jax.Array, Share]:
        """Whether this warpgroup is a follower, and its share. The first scanning block is 0."""
        HV, bands, own = self.problem.heads.HV, self.problem.bands, warpgroup(self.warpgroups)
        if self.beside:
            probe, head, band = unravel(jnp.maximum(block - self.lag, 0), (0, HV, bands))
            return own == 2, Share(block >= self.lag, probe, head, jnp.int32(0), 1, band, bands)
        number = block - probes * HV * bands
        probe, piece, head = unravel(number, (0, PIECES, HV))
        return number >= 0, Share(True, probe, head, piece, PIECES, own, self.warpgroups)
