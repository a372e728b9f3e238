"""Top-k gating. A warp owns a token, and takes its best remaining expert k times."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.moe import sort
from pallas_kernels.moe.ranking import (
    LEAST,
    first_maximum,
    in_best_groups,
    key_of,
    ranked,
    score_of,
    winner,
)
from pallas_kernels.moe.sort import WARPS, Buffers, Sort
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter, sync
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch
from pallas_kernels.mosaic.layouts import F32, I32, THREADS, WARP, full, iota, per_thread
from pallas_kernels.mosaic.target import Live, fixed
from pallas_kernels.mosaic.warps import warp_max, warp_sum
from pallas_kernels.spec import FAINT_LOGIT, FAINT_SCORE, NAN_SCORE, Array, Gating, Sorting

#: Up to here one block gates and sorts faster than two launches.
FUSED_TOKENS = WARPS


class Router(NamedTuple):
    logits: Ref
    bias: Ref
    topk_weights: Ref
    topk_ids: Ref
    tokens: Any

    @classmethod
    def of(cls, logits: Array, bias: Array | None, gating: Gating) -> "Router":
        shape = logits.shape[0], gating.top_k
        return cls(logits, bias, Output(shape, F32), Output(shape, I32), Live(shape[0]))


def obstacle(logits: Array, gating: Gating, **_: Any) -> str | None:
    if gating.top_k > WARP:
        return f"the Mosaic kernel takes up to {WARP} experts a token, not {gating.top_k}"
    if (gating.groups or 1) > WARP:
        return f"the Mosaic kernel ranks up to {WARP} groups of experts, not {gating.groups}"
    return sort.obstacle(0, logits.shape[1])


def topk_gating(logits: Array, bias: Array | None, *, gating: Gating) -> tuple[Array, ...]:
    def body(block: jax.Array, r: Router) -> None:
        await_inputs()
        _gate(r, gating, block)

    blocks = ceil_div(logits.shape[0], WARPS)
    return launch(body, Router.of(logits, bias, gating), name="moe_gating", blocks=blocks)


def route(logits: Array, bias: Array | None, *, gating: Gating) -> tuple[Array, ...]:
    tokens, sorting = logits.shape[0], Sorting(logits.shape[1])
    if fixed(tokens > FUSED_TOKENS):
        weights, ids = topk_gating(logits, bias, gating=gating)
        return weights, ids, *sort.permute_prepare(ids, sorting=sorting)
    few = Sort.of(tokens * gating.top_k, sorting)

    def body(block: jax.Array, router: Router, r: Buffers, ids_smem: Ref, *outputs: Ref) -> None:
        few.clear(r)
        await_inputs()
        _gate(router, gating, 0, ids_smem)
        sync()
        few.place(r, ids_smem, block, None, *outputs)

    ids_smem = plgpu.SMEM((FUSED_TOKENS * gating.top_k,), I32)
    buffers = Router.of(logits, bias, gating), few.buffers(), ids_smem, *few.outputs()
    return launch(body, *buffers, name="moe_route", blocks=1)


def _gate(r: Router, gating: Gating, group: Count, ids_smem: Ref = None) -> None:
    """Gates four tokens. Lane j of a warp ends with its token's j-th expert."""
    experts, layout = r.logits.shape[1], per_thread()
    lane, token = iota(THREADS) & 31, group * WARPS + (iota(THREADS) >> 5)
    ids = [lane + i for i in range(0, experts, WARP)]

    def logit(expert: jax.Array) -> jax.Array:
        x = gather(r.logits, [token, expert], (token < r.tokens) & (expert < experts), layout)
        return x.astype(F32)

    logits = scores = [logit(expert) for expert in ids]
    if gating.scoring == "sigmoid":
        faint = [FAINT_SCORE * lax.rsqrt(-x) for x in logits]
        scores = [
            jnp.where(x < FAINT_LOGIT, y, gates.sigmoid(x))
            for x, y in zip(logits, faint, strict=True)
        ]
        if r.bias is not None:
            biases = [gather(r.bias, [e], e < experts, layout).astype(F32) for e in ids]
            scores = [x + bias for x, bias in zip(scores, biases, strict=True)]
    keys = [jnp.where(e < experts, key_of(x), LEAST) for e, x in zip(ids, scores, strict=True)]
    if gating.groups and gating.top_groups and gating.top_groups < gating.groups:
        keys = in_best_groups(keys, ids, experts // gating.groups, gating.groups, gating.top_groups)

    def take(
        j: jax.Array, carry: tuple[list[jax.Array], jax.Array]
    ) -> tuple[list[jax.Array], jax.Array]:
        keys, chosen = carry
        best = winner(keys, ids)
        # Keep the array first: Mosaic treats the result of `where(mask, scalar, x)` as unsigned.
        keys = [jnp.where(e != best, key, LEAST) for e, key in zip(ids, keys, strict=True)]
        return keys, jnp.where(lane == j, best, chosen)

    _, chosen = lax.fori_loop(0, gating.top_k, take, (keys, full((THREADS,), 0, dtype=I32)))
    mine = lane < gating.top_k
    if gating.scoring == "sigmoid":
        # sigmoid(x) = exp(min(x, 0)) sigmoid(|x|), and a common factor leaves the ratios alone.
        x = logit(chosen)
        low = jnp.minimum(x, 0.0)
        if gating.renormalize:
            low -= score_of(
                warp_max(key_of(jnp.where(mine, jnp.maximum(low, NAN_SCORE), NAN_SCORE)))
            )
        weight = jnp.exp(low) * gates.sigmoid(jnp.abs(x))
    else:
        top = score_of(warp_max(first_maximum(keys, ids)[0]))
        weight = jnp.exp(ranked(logit(chosen)) - top)
        if not gating.renormalize:
            terms = [
                jnp.where(e < experts, jnp.exp(ranked(x) - top), 0.0)
                for e, x in zip(ids, logits, strict=True)
            ]
            weight /= warp_sum(sum(terms[1:], terms[0]))
    if gating.renormalize:
        total = warp_sum(jnp.where(mine, weight, 0.0))
        weight /= jnp.where(total > 0, total, 1.0)
    mine &= token < r.tokens
    scatter(r.topk_weights, [token, lane], weight * gating.scale, mine, layout)
    scatter(r.topk_ids, [token, lane], chosen, mine, layout)
    if ids_smem is not None:
        scatter(ids_smem, [token * gating.top_k + lane], chosen, mine, layout)
