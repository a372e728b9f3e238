"""Which products the kernel serves, and how its blocks divide one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.mosaic.launch import ceil_div
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.spec import NARROW, Array, Device, InputNorm

MAX_ROWS = 256


class Plan(NamedTuple):
    #: The bands of 64 columns in a block's strip.
    bands: int
    #: The blocks of a cluster, which divide the strip's rows.
    splits: int
    #: The warpgroups that multiply, and the rows of `x` that each takes: 8, 16, 32 or 64.
    workers: int
    height: int
    #: The length of the ring, and the strip's rows in each of its stages.
    stages: int
    depth: int
    #: How many stages' weights to prefetch, and the clock cycles between two of them.
    head_start: int = 0
    pace: int = 0


def serves(x: Array, weight: Array) -> bool:
    aligned = all(size > 0 and size % 8 == 0 for size in weight.shape)
    most = TILE if NARROW < weight.shape[1] < weight.shape[0] else MAX_ROWS
    return aligned and 0 < x.shape[0] <= most and weight.dtype in (jnp.bfloat16, jnp.float16)


def serves_norm(x: Array, weight: Array, dtype: DTypeLike, norm: InputNorm) -> bool:
    """The kernel applies the weight before the norm's scale, which could overflow in float16."""
    return x.dtype == weight.dtype == dtype == jnp.bfloat16 and norm.offset in (0, 1)


def plan_for(x: Array, weights: Sequence[Array], swiglu: bool, device: Device) -> Plan:
    """Only `splits` decides the order of a sum, so it must not depend on the rows of `x`."""
    (rows, inputs), total = x.shape, sum(ceil_div(w.shape[1], TILE) for w in weights)
    fewest = 1 + swiglu
    splits = max(1, min(device.sms * fewest // total, inputs // (4 * TILE), 8))
    height = min(TILE, max(8, pl.next_power_of_2(rows)))
    workers = 2 if rows > TILE and splits == 1 else 1
    blocks_a_strip = ceil_div(rows, workers * height) * splits
    widths = range(fewest, 5 if splits == 1 else 3, fewest)
    bands = next((n for n in widths if ceil_div(total, n) * blocks_a_strip <= device.sms), widths[-1])
    return Plan(bands, splits, workers, height, 4, TILE, 8, 500)
