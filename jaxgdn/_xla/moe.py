"""MoE routing, by a stable sort."""

import jax
import jax.numpy as jnp

from jaxgdn._xla.indexing import put, take_tokens, where_rows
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
    def ranked(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x), NAN_SCORE, x)

    def best(scores: jax.Array, of: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, ids = jax.lax.top_k(jnp.where(scores == 0, 0.0, scores), gating.top_k)  # -0 ties with 0.
        return jnp.take_along_axis(of, ids, axis=1), ids

    x = logits.astype(F32)
    if gating.scoring == "softmax":
        weights, ids = best(ranked(x), jax.nn.softmax(ranked(x)))
    else:
        faint = FAINT_SCORE * jax.lax.rsqrt(-jnp.minimum(x, FAINT_LOGIT))
        scores = jnp.where(x < FAINT_LOGIT, faint, jax.nn.sigmoid(x))
        x, ids = best(ranked(scores if bias is None else scores + bias.astype(F32)), x)
        logs = jax.nn.log_sigmoid(x)
        if gating.renormalize:  # A common factor keeps tiny weights from all becoming zero.
            logs -= jnp.maximum(ranked(logs), NAN_SCORE).max(axis=1, keepdims=True)
        weights = jnp.exp(logs)
    if gating.renormalize:
        total = weights.sum(axis=1, keepdims=True)
        weights /= jnp.where(total > 0, total, 1.0)
    return weights * gating.scale, ids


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
    weighted = take_tokens(inputs, rows).astype(F32) * topk_weights.astype(F32)[..., None]
    total = where_rows((rows >= 0) & (rows < len(inputs)), weighted).sum(axis=1)
    return ((total * routed_scaling_factor).astype(inputs.dtype),)
