"""Moves tokens to their experts' rows and back. A block owns a slice of one token."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.compat import Layout
from pallas_kernels.intrinsics import await_inputs, gather, scatter
from pallas_kernels.launch import Buffer, Results, ceil_div, launch, unravel
from pallas_kernels.layouts import F32, THREADS, full, iota, load, per_thread
from pallas_kernels.moe import sort
from pallas_kernels.sequences import rows_in_use


def permute(
    *, inputs: Buffer, topk_ids: Buffer, num_experts: int, is_ep: bool, wide: bool, **count: Buffer
) -> Results:
    """Rows that no route leads to are zeros."""
    (tokens, hidden), top_k = inputs.shape, topk_ids.shape[1]
    order = sort.permute_prepare(
        topk_ids=topk_ids, num_experts=num_experts, is_ep=is_ep, wide=wide, **count
    )

    def move(r: SimpleNamespace, token: jax.Array, channel: jax.Array, layout: Layout) -> None:
        inside = channel < hidden
        values = gather(r.inputs, [token, channel], inside, layout)
        used = r.expert_offsets[(num_experts, 0) if wide else num_experts]
        routes = [token * top_k + j for j in range(top_k)]
        for route, row in zip(routes, [r.src2dst[route] for route in routes], strict=True):
            scatter(r.outputs, [row, channel], values, inside & (row >= 0), layout)
            zeros = full(channel.shape, 0, layout, inputs.dtype)
            scatter(r.outputs, [route, channel], zeros, inside & (route >= used), layout)

    reads = {"inputs": inputs, **order, **count}
    return order | _by_token(move, "moe_permute", reads, tokens, tokens * top_k)


def unpermute(*, scale: float, **x: Buffer) -> Results:
    (tokens, top_k), hidden = x["topk_weights"].shape, x["inputs"].shape[1]

    def combine(r: SimpleNamespace, token: jax.Array, channel: jax.Array, layout: Layout) -> None:
        inside, exists = channel < hidden, rows_in_use(r, tokens) * top_k
        rows = [r.src2dst[token * top_k + j] for j in range(top_k)]
        kept = [(row >= 0) & (row < exists) for row in rows]
        values = [
            gather(r.inputs, [row, channel], inside & ok, layout)
            for row, ok in zip(rows, kept, strict=True)
        ]
        total = full(channel.shape, 0, layout)
        for j, value in enumerate(values):
            total += value.astype(F32) * jnp.where(kept[j], load(r.topk_weights.at[token, j]), 0.0)
        scatter(r.outputs, [token, channel], total * scale, inside, layout)

    return _by_token(combine, "moe_unpermute", x, tokens, tokens)


def _by_token(
    work: Callable[..., None], name: str, reads: Mapping[str, Any], tokens: int, rows: int
) -> Results:
    """Runs `work(refs, token, channel, layout)`, which fills `refs.outputs` [rows, hidden]."""
    hidden, dtype = reads["inputs"].shape[1], reads["inputs"].dtype
    vector = math.gcd(hidden, 16 // dtype.itemsize)
    width = THREADS * vector
    grid, layout = (tokens, ceil_div(hidden, width)), per_thread(width, vector)

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        token, part = unravel(block, grid)
        await_inputs()
        channel = part * width + iota(width, layout)
        pl.when(token < rows_in_use(r, tokens))(lambda: work(r, token, channel, layout))

    outputs = {"outputs": jax.ShapeDtypeStruct((rows, hidden), dtype)}
    return launch(body, name=name, blocks=math.prod(grid), reads=reads, outputs=outputs)
