"""A prepared step in shared memory."""

from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, scatter
from pallas_kernels.mosaic.layouts import WARP, floats, iota
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.prefill.problem import F16, STEP, Problem

#: The rows of `scales`, with a number for each token: the factors of V and of K S^T in R, of Q S^T
#: in O, and of O itself. Then GDN's decay since the step began, and the step's `exact.strain`.
SCALES = VALUE, KEY, QUERY, OUTPUT, DECAY, STRAIN = range(6)


class Stage(NamedTuple):
    """The matrices are `Strip`s, with a row for each token."""

    #: k, and below it q. GDN's are the tokens' own. KDA's are times exp(G), of about unit length.
    probes: Ref
    #: A band for each worker, which leaves its output in the same place.
    values: Ref
    #: The mixers from R to the state, and transposed from R to O.
    to_state: Ref
    to_output: Ref
    scales: Ref
    #: For each worker, the largest of its values times their factors.
    peaks: Ref
    #: For KDA: each channel's decay over the step, and a strip to work in.
    decays: Ref
    spare: Ref

    @classmethod
    def memory(cls, problem: Problem, stages: int, workers: int) -> "Stage":
        def strips(width: int, dtype: Any = F16, count: int = 1) -> Ref:
            return plgpu.SMEM((stages, count * STEP, width), dtype)

        width, kda = problem.key_width, problem.heads.kda
        return cls(
            probes=strips(width, problem.key_dtype, 1 + problem.outputs),
            values=strips(workers * TILE, problem.dtype),
            to_state=strips(width),
            to_output=strips(TILE) if problem.outputs else None,
            scales=floats(stages, len(SCALES), WARP),
            peaks=floats(stages, workers),
            decays=floats(stages, width) if kda else None,
            spare=strips(width) if kda else None,
        )

    def at(self, index: Index) -> "Stage":
        return Stage(*(None if ref is None else ref.at[index] for ref in self))

    @property
    def k(self) -> Strip:
        return Strip(self.probes)

    @property
    def q(self) -> Strip:
        return Strip(self.probes, STEP)

    def set_scales(self, row: int, values: jax.Array) -> None:
        """From `LANES`."""
        lane = iota(WARP)
        scatter(self.scales, [row, lane], values, lane >= 0, LANES)
