"""The gated RMSNorm over the last axis, and its backward pass. Half a warp owns a row.

With r = 1 / sqrt(mean(x^2) + eps), n = r x, and dn the gradient that reaches n:

    dx = r (dn - n mean(dn n))

There half a warp takes one group's rows of a span of tokens in turn, so that it can add up their
share of the weight's gradient in its own registers.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch, round_up
from pallas_kernels.mosaic.layouts import F32, Tile, full, iota
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.spec import NORM_SPAN, Array, GatedNorm

ROWS, MAX_SIZE = 16, 1024
#: The half warps of a block, and the bytes of `x` that each loads at once in the backward pass.
HALF_WARPS, BATCH_BYTES = 8, 512


def obstacle(x: Array, **_: object) -> str | None:
    if (size := x.shape[-1]) > MAX_SIZE:
        return f"the Mosaic kernel normalises up to {MAX_SIZE} channels, not {size}"
    return None


def _tile(rows: int, size: int, given: Sequence[Array | None]) -> tuple[Tile, tuple[int, int]]:
    vector = math.gcd(size, 16 // max(y.dtype.itemsize for y in given if y is not None))
    return Tile.by_rows(lanes=16, vector=vector), (rows, round_up(size, 16 * vector))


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
    tile, shape = _tile(ROWS, size, given)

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


def gated_norm_backward(
    x: Array,
    z: Array | None,
    weight: Array | None,
    bias: Array | None,
    d_out: Array,
    *,
    norm: GatedNorm,
    centered: bool = False,
    gate_first: bool = False,
    keep_zeros: bool = False,
) -> tuple[Array | None, ...]:
    (tokens, groups, size), given = x.shape, (x, z, weight, bias, d_out)
    tile, shape = _tile(HALF_WARPS, size, given)
    count = math.gcd(NORM_SPAN, max(BATCH_BYTES // (shape[1] * x.dtype.itemsize), 1))

    def body(block: jax.Array, given: Sequence[Ref], results: Sequence[Ref], tokens: Count) -> None:
        await_inputs()
        (x, z, weight, bias, d_out), (d_x, d_z, *shares) = given, results
        row, channel = block * HALF_WARPS + iota(HALF_WARPS, tile.per_row), tile.indices(shape)[1]
        span, group = (tile.rows(part(row, groups), shape) for part in (lax.div, lax.rem))
        everywhere = jnp.full(shape, True)
        inside = channel < size if size < shape[1] else everywhere

        def load(ref: Ref | None, *index: Any) -> Any:
            """With no mask, all the loads are in flight together."""
            place = [*index, jnp.where(inside, channel, 0)]
            return None if ref is None else gather(ref, place, everywhere, tile.layout)

        def widen(y: jax.Array | None, absent: float = 0.0) -> Any:
            return absent if y is None else jnp.where(inside, y.astype(F32), 0.0)

        def mean(y: jax.Array) -> jax.Array:
            return tile.rows(jnp.sum(y, axis=1) * (1 / size), shape)

        def centre(y: jax.Array) -> jax.Array:
            return jnp.where(inside, y - mean(y), 0.0) if centered else y

        scale, shift = (
            absent if ref is None else widen(load(ref, group if ref.shape[0] > 1 else 0))
            for ref, absent in ((weight, 1.0), (bias, 0.0))
        )

        def one(token: jax.Array, y: jax.Array, raw: Any, d_y: jax.Array) -> list[jax.Array]:
            """Stores the gradients of x and z, and returns those of the weight and the bias."""
            d_y = jnp.where(token < tokens, d_y, 0.0)
            if keep_zeros:
                raw, d_y = (jnp.where((y != 0) | (abs(u) < jnp.inf), u, 0.0) for u in (raw, d_y))
            gate = 1.0 if z is None else gates.activate(raw, norm.activation)
            before, after = (gate, 1.0) if gate_first else (1.0, gate)
            r = lax.rsqrt(mean(lax.square(u := centre(y * before))) + norm.eps)
            n, d_affine = u * r, d_y * after
            d_n = d_affine * scale
            d_u = centre(r * (d_n - n * mean(d_n * n)))
            place, exists = [token, group, channel], inside & (token < tokens)
            scatter(d_x, place, d_u * before, exists, tile.layout)
            if z is not None:
                d_gate = d_u * y if gate_first else d_y * (n * scale + shift)
                scatter(d_z, place, d_gate * gates.slope(raw, norm.activation), exists, tile.layout)
            return [d_affine * n, d_affine]

        def batch(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            own = [span * NORM_SPAN + (i * count + j) for j in range(count)]
            nearest = [jnp.minimum(token, tokens - 1) for token in own]
            loaded = [[load(ref, token, group) for ref in (x, z, d_out)] for token in nearest]
            for token, values in zip(own, loaded, strict=True):
                sums = list(map(jnp.add, sums, one(token, *map(widen, values))))
            return sums

        sums = lax.fori_loop(0, NORM_SPAN // count, batch, [full(shape, 0, tile.layout)] * 2)
        for ref, total in zip(shares, sums, strict=True):
            if ref is not None:
                exists = inside & (span * NORM_SPAN < tokens)
                scatter(ref, [span, group, channel], total, exists, tile.layout)

    spans = ceil_div(tokens, NORM_SPAN)
    results = [None if y is None else Output(y.shape, y.dtype) for y in (x, z)]
    results += [None if y is None else Output((spans, groups, size), F32) for y in (weight, bias)]
    name, blocks = "gated_norm_backward", ceil_div(spans * groups, HALF_WARPS)
    made = iter(launch(body, given, results, Live(tokens), name=name, blocks=blocks))
    return tuple(None if y is None else next(made) for y in results)
