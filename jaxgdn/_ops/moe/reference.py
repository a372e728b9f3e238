"""MoE routing, by a stable sort."""

import jax
import jax.numpy as jnp

from jaxgdn._ops.indexing import is_live, put, take_tokens
from pallas_kernels.spec import FAINT_LOGIT, FAINT_SCORE, NAN_SCORE, Gating, Sorting

F32, I32 = jnp.float32, jnp.int32


def permute_prepare(topk_ids: jax.Array, *, sorting: Sorting) -> tuple[jax.Array, jax.Array]:
    num_experts, is_ep, wide = sorting
    ids = jnp.clip(topk_ids.ravel(), -1, num_experts)
    order = jnp.argsort(ids, stable=True)
    ranks = jnp.zeros_like(ids).at[order].set(jnp.arange(ids.size, dtype=I32), unique_indices=True)
    offsets = jnp.cumsum(jnp.bincount(ids + 1, length=num_experts + 2)[:-1], dtype=I32)
    dropped = offsets[0] if is_ep else 0
    offsets -= dropped
    offsets = jnp.stack([offsets, 0 * offsets], axis=1) if wide else offsets
    return offsets, jnp.where(ids < num_experts, ranks - dropped, -1)


def topk_gating(
    logits: jax.Array, bias: jax.Array | None, *, gating: Gating
) -> tuple[jax.Array, jax.Array]:
    def best(scores: jax.Array, of: jax.Array) -> tuple[jax.Array, jax.Array]:
        if gating.groups and gating.top_groups and gating.top_groups < gating.groups:
            allowed = _in_best_groups(scores, gating.groups, gating.top_groups)
            places = _top(jnp.take_along_axis(scores, allowed, axis=1), gating.top_k)
            ids = jnp.take_along_axis(allowed, places, axis=1)
        else:
            ids = _top(scores, gating.top_k)
        return jnp.take_along_axis(of, ids, axis=1), ids

    x = logits.astype(F32)
    if gating.scoring == "softmax":
        weights, ids = best(_ranked(x), jax.nn.softmax(_ranked(x)))
    else:
        faint = FAINT_SCORE * jax.lax.rsqrt(-jnp.minimum(x, FAINT_LOGIT))
        scores = jnp.where(x < FAINT_LOGIT, faint, jax.nn.sigmoid(x))
        x, ids = best(_ranked(scores if bias is None else scores + bias.astype(F32)), x)
        logs = jax.nn.log_sigmoid(x)
        if gating.renormalize:  # A common factor keeps tiny weights from all becoming zero.
            logs -= jnp.maximum(_ranked(logs), NAN_SCORE).max(axis=1, keepdims=True)
        weights = jnp.exp(logs)
    if gating.renormalize:
        total = weights.sum(axis=1, keepdims=True)
        weights /= jnp.where(total > 0, total, 1.0)
    return weights * gating.scale, ids


def _ranked(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), NAN_SCORE, x)


def _top(scores: jax.Array, count: int) -> jax.Array:
    return jax.lax.top_k(jnp.where(scores == 0, 0.0, scores), count)[1]  # -0 ties with 0.


def _in_best_groups(scores: jax.Array, groups: int, kept: int) -> jax.Array:
    """Each token's experts, in order, from the groups whose best two have the highest sum."""
    tokens, size = len(scores), scores.shape[1] // groups
    sums = jax.lax.top_k(scores.reshape(tokens, groups, size), 2)[0].sum(axis=2)
    firsts = jnp.sort(_top(_ranked(sums), kept)) * size
    return (firsts[..., None] + jnp.arange(size, dtype=I32)).reshape(tokens, kept * size)


def route(logits: jax.Array, bias: jax.Array | None, *, gating: Gating) -> tuple[jax.Array, ...]:
    weights, ids = topk_gating(logits, bias, gating=gating)
    return weights, ids, *permute_prepare(ids, sorting=Sorting(logits.shape[1]))


def permute(inputs: jax.Array, topk_ids: jax.Array, *, sorting: Sorting) -> tuple[jax.Array, ...]:
    offsets, src2dst = permute_prepare(topk_ids, sorting=sorting)
    tokens = jnp.repeat(jnp.arange(len(inputs), dtype=I32), topk_ids.shape[1])
    sources = jnp.full_like(src2dst, len(inputs))
    sources = put(sources, src2dst, tokens) if tokens.size else sources
    return take_tokens(inputs, sources), offsets, src2dst


def unpermute(
    topk_weights: jax.Array, inputs: jax.Array, src2dst: jax.Array, *, routed_scaling_factor: float
) -> tuple[jax.Array]:
    rows = src2dst.reshape(topk_weights.shape)
    weights = jnp.where(is_live(rows, inputs), topk_weights.astype(F32), 0)
    total = jnp.sum(take_tokens(inputs, rows).astype(F32) * weights[..., None], axis=1)
    return ((total * routed_scaling_factor).astype(inputs.dtype),)
