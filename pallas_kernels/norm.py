"""The gated RMSNorm over the last axis. Half a warp owns a row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch, round_up
from pallas_kernels.mosaic.layouts import F32, Tile, iota
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.spec import Array, GatedNorm

ROWS, MAX_SIZE = 16, 1024


def obstacle(x: Array, **_: object) -> str | None:
    if (size := x.shape[-1]) > MAX_SIZE:
        return f"the Mosaic kernel normalises up to {MAX_SIZE} channels, not {size}"
    return None


def gated_norm(
    x: Array,
    z: Array | None,
    weight: Array | None,
    bias: Array | None,
    *,
    norm: GatedNorm,
    centered: bool = False,
    gate_first: bool = False,
    keep_zeros: bool = False,
) -> tuple[Array, ...]:
    """With `keep_zeros`, a zero stays one whatever its gate holds, as that of padding must."""
    (tokens, groups, size), given = x.shape, (x, z, weight, bias)
    vector = math.gcd(size, 16 // max(y.dtype.itemsize for y in given if y is not None))
    tile, shape = Tile.by_rows(lanes=16, vector=vector), (ROWS, round_up(size, 16 * vector))

    def body(
        block: jax.Array, x: Ref, z: Ref, weight: Ref, bias: Ref, out: Ref, tokens: Count
    ) -> None:
        await_inputs()
        row, channel = block * ROWS + iota(ROWS, tile.per_row), tile.indices(shape)[1]
        inside = channel < size if size < shape[1] else jnp.full(shape, True)
        # Rows past the last read that one: with no mask, all the loads are in flight together.
        token = tile.rows(lax.div(row, groups), shape)
        place = [jnp.minimum(token, tokens - 1), tile.rows(lax.rem(row, groups), shape), channel]

        def get(ref: Ref | None, absent: float) -> Any:
            if ref is None:
                return absent
            index = place if len(ref.shape) == 3 else [place[1] if ref.shape[0] > 1 else 0, channel]
            return gather(ref, index, inside, tile.layout).astype(F32)

        def mean(y: jax.Array) -> jax.Array:
            return tile.rows(jnp.sum(y, axis=1) * (1 / size), shape)

        y, gate, scale, shift = get(x, 0.0), get(z, 1.0), get(weight, 1.0), get(bias, 0.0)
        sync_warp()  # Or the compiler would put off the weights' loads until after the sums.
        gate = gate if z is None else gates.activate(gate, norm.activation)
        y = y * gate if gate_first else y
        y = jnp.where(inside, y - mean(y), 0.0) if centered else y
        normed = y * lax.rsqrt(mean(y * y) + norm.eps) * scale + shift
        normed = normed if gate_first else normed * gate
        normed = jnp.where(y == 0, 0.0, normed) if keep_zeros else normed
        scatter(out, place, normed, inside & (token < tokens), tile.layout)

    out, blocks = Output(x.shape, x.dtype), ceil_div(tokens * groups, ROWS)
    return launch(body, *given, out, Live(tokens), name="gated_norm", blocks=blocks)
