"""The gated RMSNorm over the last axis. Half a warp owns a row."""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import gates
from pallas_kernels.intrinsics import await_inputs, gather, scatter
from pallas_kernels.launch import Buffer, Results, ceil_div, launch, round_up
from pallas_kernels.layouts import F32, Tile, iota
from pallas_kernels.model import GatedNorm
from pallas_kernels.sequences import rows_in_use

ROWS, MAX_SIZE = 16, 1024


def obstacle(size: int) -> str | None:
    if size > MAX_SIZE:
        return f"the Mosaic kernel normalises up to {MAX_SIZE} channels, not {size}"
    return None


def gated_norm(*, norm: GatedNorm, centered: bool, gate_first: bool, **x: Buffer) -> Results:
    """`x` and `gate` are [tokens, groups, size]; `weight` and `bias` are [1 or groups, size]."""
    tokens, groups, size = x["x"].shape
    vector = math.gcd(size, 16 // max(x[k].dtype.itemsize for k in x if k != "count"))
    tile, shape = Tile.by_rows(lanes=16, vector=vector), (ROWS, round_up(size, 16 * vector))

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        await_inputs()
        row, channel = block * ROWS + iota(ROWS, tile.per_row), tile.indices(shape)[1]
        token, group = (tile.rows(f(row, groups), shape) for f in (lax.div, lax.rem))
        exists = (token < rows_in_use(r, tokens)) & (channel < size)

        def get(name: str) -> jax.Array:
            ref = getattr(r, name)
            leading = [token, group] if len(ref.shape) == 3 else [group if ref.shape[0] > 1 else 0]
            return gather(ref, [*leading, channel], exists, tile.layout).astype(F32)

        def mean(y: jax.Array) -> jax.Array:
            return tile.rows(jnp.sum(y, axis=1) * (1 / size), shape)

        y, gate = get("x"), gates.activate(get("gate"), norm.activation) if "gate" in x else 1.0
        y = y * gate if gate_first else y
        y = jnp.where(exists, y - mean(y), 0.0) if centered else y
        y = y * lax.rsqrt(mean(y * y) + norm.eps) * get("weight")
        y += get("bias") if "bias" in x else 0.0
        scatter(r.out, [token, group, channel], y if gate_first else y * gate, exists, tile.layout)

    out = jax.ShapeDtypeStruct((tokens, groups, size), x["x"].dtype)
    blocks = ceil_div(tokens * groups, ROWS)
    return launch(body, name="gated_norm", blocks=blocks, reads=x, outputs={"out": out})
