"""Moves tokens to their experts' rows and back. A block owns a slice of one token."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.moe import sort
from pallas_kernels.mosaic.compat import Layout, Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, unravel
from pallas_kernels.mosaic.layouts import F32, THREADS, full, iota, load, per_thread
from pallas_kernels.mosaic.target import Live
from pallas_kernels.spec import Array, Sorting


def permute(inputs: Array, topk_ids: Array, *, sorting: Sorting) -> tuple[Array, ...]:
    """Rows that no route leads to are zeros."""
    (tokens, hidden), top_k = inputs.shape, topk_ids.shape[1]
    order = sort.permute_prepare(topk_ids, sorting=sorting)

    def move(token: jax.Array, channel: jax.Array, layout: Layout, *refs: Ref) -> None:
        (inputs, outputs, offsets, src2dst), inside = refs, channel < hidden
        values = gather(inputs, [token, channel], inside, layout)
        used = offsets[(sorting.num_experts, 0) if sorting.wide else sorting.num_experts]
        routes = [token * top_k + j for j in range(top_k)]
        for route, row in zip(routes, [src2dst[route] for route in routes], strict=True):
            scatter(outputs, [row, channel], values, inside & (row >= 0), layout)
            zeros = full(channel.shape, 0, layout, inputs.dtype)
            scatter(outputs, [route, channel], zeros, inside & (route >= used), layout)

    return _by_token(move, "moe_permute", tokens, tokens * top_k, inputs, *order), *order


def unpermute(
    topk_weights: Array, inputs: Array, src2dst: Array, *, routed_scaling_factor: float
) -> tuple[Array, ...]:
    (tokens, top_k), (routes, hidden) = topk_weights.shape, inputs.shape

    def combine(token: jax.Array, channel: jax.Array, layout: Layout, *refs: Ref) -> None:
        (inputs, outputs, src2dst, weights, routes), inside = refs, channel < hidden
        rows = [src2dst[token * top_k + j] for j in range(top_k)]
        kept = [(row >= 0) & (row < routes) for row in rows]
        values = [
            gather(inputs, [row, channel], inside & ok, layout)
            for row, ok in zip(rows, kept, strict=True)
        ]
        total = full(channel.shape, 0, layout)
        for j, value in enumerate(values):
            total += value.astype(F32) * jnp.where(kept[j], load(weights.at[token, j]), 0.0)
        scatter(outputs, [token, channel], total * routed_scaling_factor, inside, layout)

    buffers = inputs, src2dst, topk_weights, Live(routes)
    return (_by_token(combine, "moe_unpermute", tokens, tokens, *buffers),)


def _by_token(
    work: Callable[..., None], name: str, tokens: int, rows: int, inputs: Array, *buffers: Any
) -> Array:
    """Runs `work(token, channel, layout, inputs, outputs, *refs)`, which fills `rows` outputs."""
    hidden = inputs.shape[1]
    vector = math.gcd(hidden, 16 // inputs.dtype.itemsize)
    width = THREADS * vector
    grid, layout = (tokens, ceil_div(hidden, width)), per_thread(width, vector)

    def body(block: jax.Array, *refs: Ref) -> None:
        token, part = unravel(block, grid)
        await_inputs()
        work(token, part * width + iota(width, layout), layout, *refs)

    outputs = Output((rows, hidden), inputs.dtype)
    return launch(body, inputs, outputs, *buffers, name=name, blocks=math.prod(grid))[0]
