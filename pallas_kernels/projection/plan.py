"""Which products the kernel serves, and how its blocks divide one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.mosaic.compat import has_tile_descriptors
from pallas_kernels.mosaic.launch import ceil_div
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.spec import NARROW, Array, Device, InputNorm

MAX_ROWS = 256


class Plan(NamedTuple):
    #: The bands of 64 columns in a strip, and the strips that a block takes one after another.
    bands: int
    turns: int
    #: The blocks of a cluster that divide a strip's rows. Those have one turn.
    splits: int
    #: The warpgroups that multiply, and the rows of `x` that each takes: 8, 16, 32 or 64.
    workers: int
    height: int
    #: The length of the ring, and the strip's rows in each of its stages.
    stages: int
    depth: int
    #: With SwiGLU a strip may have 16 or 32 more columns of each weight, from past all the bands.
    sliver: int = 0

    @property
    def width(self) -> int:
        """The columns of a strip, in all the weights together."""
        return self.bands * TILE + 2 * self.sliver

    def count_strips(self, weights: Sequence[Array]) -> int:
        """Those of one turn."""
        columns = 2 * weights[0].shape[1] if self.sliver else TILE * count_bands(weights)
        return ceil_div(columns, self.width * self.turns)

    def count_panels(self, x: Array) -> int:
        """The blocks that divide the rows of `x`."""
        return ceil_div(x.shape[0], self.workers * self.height)

    def count_joined(self, x: Array) -> int:
        """The panels in a cluster. Neighbours that fetch the same weights ease the L2 cache."""
        return self.count_panels(x) if self.splits > 1 and self.workers > 1 else 1


def serves(x: Array, weight: Array) -> bool:
    """Rows are copied 16 bytes at a time."""
    aligned = all(size > 0 and size % 8 == 0 for size in weight.shape)
    fits = aligned and 0 < x.shape[0] <= MAX_ROWS and weight.dtype in (jnp.bfloat16, jnp.float16)
    return fits and has_tile_descriptors()


def serves_head(x: Array, head: Array) -> bool:
    """`head` is [words, inputs], and must hold a strip of the widest kind."""
    words, inputs = head.shape
    strip = jax.ShapeDtypeStruct((inputs, 4 * TILE), head.dtype)
    return x.dtype == head.dtype and words >= strip.shape[1] and serves(x, strip)


def serves_norm(x: Array, weight: Array, dtype: DTypeLike, norm: InputNorm) -> bool:
    """The kernel applies the weight before the norm's scale, which could overflow in float16."""
    return x.dtype == weight.dtype == dtype == jnp.bfloat16 and norm.offset in (0, 1)


def count_bands(weights: Sequence[Array]) -> int:
    return sum(ceil_div(weight.shape[1], TILE) for weight in weights)


def plan_for(x: Array, weights: Sequence[Array], swiglu: bool, device: Device) -> Plan:
    """At most one block for each SM, and as little as can be for the busiest."""
    return _cheapest(_choices(x, weights, swiglu, device), x, weights, device)


def plan_for_head(x: Array, weights: Sequence[Array], device: Device) -> Plan:
    """These weights lie transposed, so a deeper stage reads longer runs of memory."""
    few_rows = _plan(x, 2, 1, 1)._replace(depth=2 * TILE)
    choices = [few_rows] if x.shape[0] <= TILE else [_plan(x, n, 1, 2) for n in (4, 3, 2)]
    return _cheapest(choices, x, weights, device)


def _choices(x: Array, weights: Sequence[Array], swiglu: bool, device: Device) -> list[Plan]:
    """The widest come first.

    A weight that is taller than wide has few strips. Past one tile of rows those must also be wide,
    or their blocks would fetch `x` too often. So it is split further, and sums in another order.
    """
    (rows, inputs), narrowest = x.shape, 2 if swiglu else 1
    widths = range(4, 0, -narrowest)
    whole = [_plan(x, bands, 1, 1 + (rows > TILE)) for bands in widths]
    if swiglu and rows > 2 * TILE:  # Now the tensor cores set the pace, so no SM should be idle.
        whole += [
            _plan(x, n, 1, 2)._replace(sliver=more) for n, more in ((4, 16), (2, 32), (2, 16))
        ]
    if rows > TILE and NARROW < max(weight.shape[1] for weight in weights) < inputs:
        split = (_plan(x, bands, splits, 2) for splits in (2, 4) for bands in widths[1:])
        return whole + [plan for plan in split if _count_turns(plan, x, weights, device) == 1]
    splits = _count_splits(count_bands(weights) // narrowest, inputs, device)
    return [_plan(x, bands, splits, 1) for bands in widths if bands <= 2] if splits > 1 else whole


def _plan(x: Array, bands: int, splits: int, workers: int) -> Plan:
    """With one turn, and no stages yet."""
    height = min(TILE, max(8, pl.next_power_of_2(x.shape[0])))
    return Plan(bands, 1, splits, workers, height, 0, 2 * TILE if bands == 1 else TILE)


def _cheapest(choices: list[Plan], x: Array, weights: Sequence[Array], device: Device) -> Plan:
    """The first of the `choices` that takes the least time, with its turns and its stages."""
    inputs = x.shape[1]

    def cost(plan: Plan) -> float:
        """A worker's `x` counts as half a band, and each block that sends sums as 350 inputs."""
        reading = (plan.width / TILE + plan.workers / 2) * inputs / plan.splits
        sending = plan.bands * (plan.splits - 1) * 350
        return _count_turns(plan, x, weights, device) * (reading + sending)

    plan = min(choices, key=cost)
    if plan.splits == 1:
        plan = plan._replace(turns=_count_turns(plan, x, weights, device))
    strips = plan.count_strips(weights)
    wanted = round(_in_flight(device) / (2 * plan.depth * plan.width * strips * plan.splits))
    stage_bytes = 2 * plan.depth * (plan.width + plan.workers * plan.height + 8)
    spare = device.smem_bytes - 5 * 1024  # Each buffer is padded to 1 KiB, as are the barriers.
    steps = plan.turns * ceil_div(inputs, plan.splits * plan.depth)
    return plan._replace(stages=min(max(wanted, 3 + plan.workers), spare // stage_bytes, 1 + steps))


def _count_turns(plan: Plan, x: Array, weights: Sequence[Array], device: Device) -> int:
    """A cluster lies within one group of SMs, so clusters of more than two cannot fill a GPU.

    A Hopper of 132 SMs holds 14 clusters of 8 at once, but not 40 of 3.
    """
    in_clusters = 112 if device.sms == 132 else int(0.7 * device.sms)
    sms = in_clusters if plan.splits * plan.count_joined(x) > 2 else device.sms
    return ceil_div(plan.count_strips(weights), max(1, sms // (plan.splits * plan.count_panels(x))))


def _in_flight(device: Device) -> int:
    """The bytes of weights in all the rings together, which the memory delivers in about 2 us.

    With fewer it idles. With more, some blocks get ahead of the others, which then finish alone.
    """
    return 9_000_000 if "H200" in device.name else 6_000_000


def _count_splits(strips: int, inputs: int, device: Device) -> int:
    """This decides the order of a sum, so it does not depend on the rows of `x`."""
    for splits, share in ((8, 0.7), (4, 0.8), (2, 1.0)):
        if strips * splits <= share * device.sms and inputs >= 4 * TILE * splits:
            return splits
    return 1
