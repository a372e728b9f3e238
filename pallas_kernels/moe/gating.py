"""Top-k gating. A warp owns a token: it scores the experts, ranks them, and weighs the best k."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.moe import sort
from pallas_kernels.moe.ranking import (
    LEAST,
    best,
    in_best_groups,
    key_of,
    ranked,
    runs_shape,
    score_of,
)
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, pick, scatter
from pallas_kernels.mosaic.launch import Output, ceil_div, launch
from pallas_kernels.mosaic.layouts import F32, I32, THREADS, WARP, WARPS, iota, per_thread
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.warps import warp_max, warp_sum
from pallas_kernels.spec import FAINT_LOGIT, FAINT_SCORE, NAN_SCORE, Array, Gating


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
    def body(block: jax.Array, r: Router, runs_smem: Ref) -> None:
        await_inputs()
        gate(r, gating, block * WARPS, runs_smem)

    buffers = Router.of(logits, bias, gating), plgpu.SMEM(runs_shape(logits.shape[1]), I32)
    return launch(body, *buffers, name="moe_gating", blocks=ceil_div(logits.shape[0], WARPS))


def gate(
    r: Router,
    gating: Gating,
    first: jax.Array,
    runs_smem: Ref,
    pass_on: Callable[[jax.Array, jax.Array, jax.Array], None] = lambda *_: None,
) -> None:
    """Gates four tokens from the `first` on. Lane j of a warp ends with its token's j-th expert.

    Before the weights are worked out, `pass_on` gets each thread's route, its expert, and whether
    there is such a route.
    """
    experts, lane = r.logits.shape[1], iota(THREADS) & (WARP - 1)
    token, ids = first + (iota(THREADS) >> 5), [lane + i for i in range(0, experts, WARP)]

    def logit(expert: jax.Array) -> jax.Array:
        row, column = jnp.minimum(token, r.tokens - 1), jnp.minimum(expert, experts - 1)
        return pick(r.logits, row, column).astype(F32)

    logits = [logit(expert) for expert in ids]
    key, chosen = best(_keys(r, gating, logits, ids), gating.top_k, runs_smem)
    mine = lane < gating.top_k
    exists = mine & (token < r.tokens)
    pass_on(token * gating.top_k + lane, chosen, exists)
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
        top = score_of(warp_max(key))
        weight = jnp.exp(score_of(key) - top)
        if not gating.renormalize:
            terms = [
                jnp.where(e < experts, jnp.exp(ranked(x) - top), 0.0)
                for e, x in zip(ids, logits, strict=True)
            ]
            weight /= warp_sum(sum(terms[1:], terms[0]))
    if gating.renormalize:
        total = warp_sum(jnp.where(mine, weight, 0.0))
        weight /= jnp.where(total > 0, total, 1.0)
    scatter(r.topk_weights, [token, lane], weight * gating.scale, exists, per_thread())
    scatter(r.topk_ids, [token, lane], chosen, exists, per_thread())


def _keys(
    r: Router, gating: Gating, logits: list[jax.Array], ids: list[jax.Array]
) -> list[jax.Array]:
    """What the experts are ranked by."""
    experts, scores = r.logits.shape[1], logits
    if gating.scoring == "sigmoid":
        scores = [
            jnp.where(x < FAINT_LOGIT, FAINT_SCORE * lax.rsqrt(-x), gates.sigmoid(x))
            for x in logits
        ]
        if r.bias is not None:
            biases = [pick(r.bias, jnp.minimum(e, experts - 1)).astype(F32) for e in ids]
            scores = [x + bias for x, bias in zip(scores, biases, strict=True)]
    keys = [jnp.where(e < experts, key_of(x), LEAST) for e, x in zip(ids, scores, strict=True)]
    if gating.groups and gating.top_groups and gating.top_groups < gating.groups:
        return in_best_groups(keys, ids, experts // gating.groups, gating.groups, gating.top_groups)
    return keys
