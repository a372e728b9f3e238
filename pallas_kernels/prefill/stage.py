"""A prepared step in shared memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, scatter
from pallas_kernels.mosaic.layouts import MMA, WARP, WARPS, floats, iota, load
from pallas_kernels.mosaic.products.tensor_cores import fitting
from pallas_kernels.mosaic.strips import Place, Strip
from pallas_kernels.mosaic.tiles import SQUARE, TILE, peak
from pallas_kernels.mosaic.warps import fill
from pallas_kernels.prefill.problem import F16, STEP, Problem

#: The rows of `scales`, with a number for each token: the factors of V and of K S^T in R, of Q S^T
#: in O, and of O itself. Then the decay since the step began, and the step's `exact.strain`. Of
#: KDA's decays there is only that of the slowest channel over the whole step, if anything needs it.
SCALES = VALUE, KEY, QUERY, OUTPUT, DECAY, STRAIN = range(6)
#: A problem that `keeps` has two more: the length of k in units of the stage's, and the factor of
#: K S^T in the error.
KEPT_SCALES = LENGTH, PREDICTION = range(len(SCALES), len(SCALES) + 2)
#: The bands of values that a `Summary` has the registers for.
SUMMARIZED_BANDS = 2
#: The peak of a block of kept numbers is between this and twice this.
KEPT_LEVEL = 1024.0


class Stage(NamedTuple):
    """The matrices are `Strip`s, with a row for each token."""

    #: k, and below it q. GDN's are the tokens' own. KDA's are times exp(G), of about unit length.
    probes: Ref
    #: A band for each worker, which leaves its output in the same place.
    values: Ref
    #: The mixers from R to the state, and from R to O. That is transposed, unless it `retreats`.
    #: Below it may be the one from R to what the step's earlier tokens predict.
    to_state: Ref
    to_output: Ref
    scales: Ref
    #: For each worker, the largest of its values times their factors.
    peaks: Ref
    #: For KDA: each channel's decay over the step, and a strip to work in.
    decays: Ref
    spare: Ref
    #: What the workers `keep` goes to the spare strip too. Each of their warps has a scale.
    kept_scales: Ref
    #: A `Summary` takes its values as bfloat16. This is what that leaves of float16 ones.
    remainders: Ref

    @classmethod
    def memory(cls, problem: Problem, stages: int, workers: int) -> "Stage":
        def strips(width: int, dtype: Any = F16, count: int = 1) -> Ref:
            return plgpu.SMEM((stages, count * STEP, width), dtype)

        width, kda = problem.key_width, problem.heads.kda
        bands = SUMMARIZED_BANDS if problem.summarizes else workers
        two_terms = problem.summarizes and problem.dtype == F16
        spare = max(width * kda, workers * TILE * problem.keeps)
        return cls(
            probes=strips(width, problem.key_dtype, 1 + problem.outputs),
            values=strips(bands * TILE, problem.dtype),
            to_state=strips(width),
            to_output=strips(STEP, count=1 + problem.keeps_errors) if problem.outputs else None,
            scales=floats(stages, len(SCALES) + len(KEPT_SCALES) * problem.keeps, WARP),
            peaks=floats(stages, workers),
            decays=floats(stages, width) if kda else None,
            spare=strips(spare) if spare else None,
            kept_scales=floats(stages, workers, WARPS) if problem.keeps else None,
            remainders=strips(bands * TILE) if two_terms else None,
        )

    def at(self, index: Index) -> "Stage":
        return Stage(*(None if ref is None else ref.at[index] for ref in self))

    def of_warp(self, worker: Index, warp: Index | slice) -> "Stage":
        own = None if self.kept_scales is None else self.kept_scales.at[worker, warp]
        return self._replace(kept_scales=own)

    @property
    def k(self) -> Strip:
        return Strip(self.probes)

    @property
    def q(self) -> Strip:
        return Strip(self.probes, STEP)

    def by_token(self, row: int) -> jax.Array:
        """A row of the `scales`, for the columns of a band."""
        return load(self.scales.at[row, :STEP], MMA.per_column)

    def decay(self, problem: Problem) -> Callable[[int], jax.Array]:
        """Gives the step's decay of each tile of a band. Only GDN's is loaded at once."""
        if problem.heads.kda:
            return lambda i: MMA.load_columns(self.decays.at[pl.ds(i * TILE, TILE)], SQUARE)
        rate = self.scales[DECAY, STEP - 1]
        return lambda i: rate

    def at_true_length(self, problem: Problem, x: jax.Array) -> jax.Array:
        """For a band's products with the stage's keys."""
        if problem.has_unit_keys:
            return x
        return x * MMA.columns(self.by_token(LENGTH), x.shape)

    def keep(self, place: Place, x: jax.Array, scale: jax.Array | float = 1.0) -> None:
        """A worker's band of 16 columns, times a `scale`."""
        own, inverse = fitting(peak(x), KEPT_LEVEL)
        Strip(self.spare).put_band(place, x * inverse)
        fill(self.kept_scales, own * scale)

    def set_scales(self, row: int, values: jax.Array) -> None:
        """From `LANES`."""
        lane = iota(WARP)
        scatter(self.scales, [row, lane], values, lane >= 0, LANES)
