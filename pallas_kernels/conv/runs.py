"""A run of adjacent channels for each thread, so that one access moves a token's whole run."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.conv.channels import Channels
from pallas_kernels.mosaic.compat import Layout, Ref
from pallas_kernels.mosaic.intrinsics import gather, scatter, with_registers
from pallas_kernels.mosaic.layouts import THREADS, WARP, per_thread
from pallas_kernels.mosaic.target import fixed, interpreting
from pallas_kernels.mosaic.views import View
from pallas_kernels.spec import Array


def run_length(x: Array, most: int) -> int:
    """The longest run, up to a power of two `most`, that is aligned in every row of `x`."""
    place = (x.offset, x.stride) if isinstance(x, View) else ()
    return fixed(math.gcd(most, x.shape[1], *place))


@dataclasses.dataclass(frozen=True)
class Runs:
    """The same channels of the same threads in two layouts."""

    #: A run is one vector, as in a token.
    whole: Channels
    #: Each channel is on its own, as in the weights and the state, where the taps lie between.
    apart: Channels

    @classmethod
    def of(cls, state: Ref, part: jax.Array, run: int) -> "Runs":
        count = THREADS * run
        layouts = per_thread(count, run), _apart(run)
        return cls(*(Channels.of(state, part, count, layout) for layout in layouts))

    def load(self, x: Ref, token: jax.Array) -> jax.Array:
        """A token that must exist, in its own dtype. With no mask, many loads can be in flight."""
        return _unmasked(self.whole, x, [token], [])

    def store(self, out: Ref, token: jax.Array, value: jax.Array, where: Any = True) -> None:
        whole = self.whole
        scatter(out, [token, whole.index], value, whole.exists & where, whole.layout)

    def collect(self, ref: Ref, *leading: jax.Array, tap: int | None = None) -> jax.Array:
        """`ref[*leading, channels, tap]`, which must exist, in the layout of a token."""
        apart = _unmasked(self.apart, ref, [*leading], [] if tap is None else [tap])
        return _joined(apart.astype(jnp.float32), self.apart.layout, self.whole.layout)


def _unmasked(channels: Channels, ref: Ref, before: list[Any], after: list[Any]) -> jax.Array:
    """Threads past the last channel read the first."""
    index = jnp.where(channels.exists, channels.index, 0)
    return gather(ref, [*before, index, *after], jnp.full(index.shape, True), channels.layout)


def _apart(run: int) -> Layout:
    if run == 1:
        return per_thread()
    tiling = plgpu.Tiling(((THREADS * run,), (WARP * run,), (run,), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-3,), vector_dim=-1)


def _joined(x: jax.Array, apart: Layout, whole: Layout) -> jax.Array:
    """Makes one vector of a thread's registers, which takes no instruction."""
    if interpreting() or len(x) == THREADS:
        return x
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=whole)

    @plgpu.inline_mgpu(arg_types=(apart,), return_type=result)
    def join(_: Any, array: Any) -> Any:
        like = mgpu.FragmentedArray.splat(mgpu.c(0, array.mlir_dtype), x.shape, whole.to_mgpu())
        return with_registers(like, [mgpu.utils.vector_concat(list(array.registers.flat))], None)

    return join(x)
