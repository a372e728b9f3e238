"""Top-k gating. A warp owns a token, and takes its best remaining expert k times."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gates
from pallas_kernels.compat import Ref
from pallas_kernels.intrinsics import await_inputs, gather, scatter, sync
from pallas_kernels.launch import Buffer, Results, ceil_div, launch, round_up
from pallas_kernels.layouts import F32, I32, THREADS, WARP, full, iota, per_thread
from pallas_kernels.moe import sort as sorting
from pallas_kernels.moe.sort import WARPS, Sort
from pallas_kernels.sequences import Count, rows_in_use
from pallas_kernels.warps import warp_max, warp_sum

#: A NaN score ranks as this.
NAN_SCORE = -1e30
#: Up to here one block gates and sorts faster than two launches.
FUSED_TOKENS = WARPS
_LEAST = -(2**31)


@dataclasses.dataclass(frozen=True)
class Gating:
    top_k: int
    scoring: str
    renormalize: bool
    scale: float


def obstacle(experts: int, gating: Gating) -> str | None:
    if gating.top_k > WARP:
        return f"the Mosaic kernel takes up to {WARP} experts a token, not {gating.top_k}"
    return sorting.obstacle(0, experts)


def topk_gating(*, gating: Gating, **x: Buffer) -> Results:
    tokens = x["logits"].shape[0]

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        await_inputs()
        _gate(r, gating, block, rows_in_use(r, tokens))

    blocks, outputs = ceil_div(tokens, WARPS), _outputs(tokens, gating)
    return launch(body, name="moe_gating", blocks=blocks, reads=x, outputs=outputs)


def route(*, gating: Gating, **x: Buffer) -> Results:
    tokens, experts = x["logits"].shape
    if tokens > FUSED_TOKENS or "count" in x:
        gated = topk_gating(gating=gating, **x)
        options: dict[str, Any] = {"num_experts": experts, "is_ep": False, "wide": False}
        options |= {"count": x["count"]} if "count" in x else {}
        return gated | sorting.permute_prepare(topk_ids=gated["topk_ids"], **options)
    sort = Sort(tokens * gating.top_k, experts, is_ep=False, wide=False)

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        sort.clear(r)
        await_inputs()
        pl.loop(0, ceil_div(tokens, WARPS))(lambda i: _gate(r, gating, i, tokens, r.ids_smem))
        sync()
        sort.place(r, r.ids_smem, sort.ids, block)

    return launch(
        body,
        name="moe_route",
        blocks=1,
        reads=x,
        outputs=_outputs(tokens, gating) | sort.outputs(),
        scratch=sort.scratch() | {"ids_smem": plgpu.SMEM((round_up(sort.ids, 4),), I32)},
    )


def _outputs(tokens: int, gating: Gating) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        "topk_weights": jax.ShapeDtypeStruct((tokens, gating.top_k), F32),
        "topk_ids": jax.ShapeDtypeStruct((tokens, gating.top_k), I32),
    }


def _gate(
    r: SimpleNamespace, gating: Gating, group: jax.Array, tokens: Count, ids_smem: Ref = None
) -> None:
    """Gates four tokens. Lane j of a warp ends with its token's j-th expert."""
    experts, layout = r.logits.shape[1], per_thread()
    lane, token = iota(THREADS) & 31, group * WARPS + (iota(THREADS) >> 5)
    ids = [lane + i for i in range(0, experts, WARP)]

    def logit(expert: jax.Array) -> jax.Array:
        x = gather(r.logits, [token, expert], (token < tokens) & (expert < experts), layout)
        return x.astype(F32)

    logits = scores = [logit(expert) for expert in ids]
    if gating.scoring == "sigmoid":
        scores = [gates.sigmoid(x) for x in logits]
        if hasattr(r, "bias"):
            biases = [gather(r.bias, [e], e < experts, layout).astype(F32) for e in ids]
            scores = [x + bias for x, bias in zip(scores, biases, strict=True)]
    keys = [jnp.where(e < experts, _ordered(x), _LEAST) for e, x in zip(ids, scores, strict=True)]

    def take(
        j: jax.Array, carry: tuple[list[jax.Array], jax.Array]
    ) -> tuple[list[jax.Array], jax.Array]:
        keys, chosen = carry
        best, where = _first_maximum(keys, ids)
        winner = -warp_max(jnp.where(best == warp_max(best), -where, _LEAST))
        # Keep the array first: Mosaic treats the result of `where(mask, scalar, x)` as unsigned.
        keys = [jnp.where(e != winner, key, _LEAST) for e, key in zip(ids, keys, strict=True)]
        return keys, jnp.where(lane == j, winner, chosen)

    _, chosen = lax.fori_loop(0, gating.top_k, take, (keys, full((THREADS,), 0, dtype=I32)))
    mine = lane < gating.top_k
    if gating.scoring == "sigmoid":
        weight = gates.sigmoid(logit(chosen))
    else:
        top = _score(warp_max(_first_maximum(keys, ids)[0]))
        weight = jnp.exp(_ranked(logit(chosen)) - top)
        if not gating.renormalize:
            terms = [
                jnp.where(e < experts, jnp.exp(_ranked(x) - top), 0.0)
                for e, x in zip(ids, logits, strict=True)
            ]
            weight /= warp_sum(sum(terms[1:], terms[0]))
    if gating.renormalize:
        total = warp_sum(jnp.where(mine, weight, 0.0))
        weight /= jnp.where(total > 0, total, 1.0)
    mine &= token < tokens
    scatter(r.topk_weights, [token, lane], weight * gating.scale, mine, layout)
    scatter(r.topk_ids, [token, lane], chosen, mine, layout)
    if ids_smem is not None:
        scatter(ids_smem, [token * gating.top_k + lane], chosen, mine, layout)


def _first_maximum(keys: list[jax.Array], ids: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Each thread's largest key and the lowest id that has it, by a tree for a short chain."""
    if len(keys) == 1:
        return keys[0], ids[0]
    half = len(keys) // 2
    low, low_id = _first_maximum(keys[:half], ids[:half])
    high, high_id = _first_maximum(keys[half:], ids[half:])
    return jnp.maximum(low, high), jnp.where(high > low, high_id, low_id)


def _ranked(x: jax.Array) -> jax.Array:
    return jnp.where(x == x, x, NAN_SCORE)


def _ordered(score: jax.Array) -> jax.Array:
    """An int32 that orders as the score does, and is above `_LEAST`. Both zeros become 0."""
    bits = lax.bitcast_convert_type(_ranked(score), I32)
    return jnp.where(bits < 0, _LEAST - bits, bits)


def _score(key: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(jnp.where(key < 0, _LEAST - key, key), F32)
