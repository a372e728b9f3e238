"""The causal conv, the gated norm, and the decode step between them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._xla import recurrence, ring
from jaxgdn._xla.indexing import (
    draft_places,
    put,
    put_tokens,
    take,
    take_tokens,
    targets,
    where_rows,
)
from jaxgdn._xla.recurrence import F32
from jaxgdn._xla.ring import accepted_path
from pallas_kernels.launch import Results
from pallas_kernels.model import DRAFTS, GatedNorm, Rule, is_live


def _activate(x: jax.Array, activation: str | None) -> jax.Array:
    return {None: lambda x: x, "silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}[activation](x)


def _convolve(
    windows: jax.Array, live: jax.Array, x: Mapping[str, jax.Array], activation: str | None
) -> jax.Array:
    """From windows [..., C, W], oldest input first."""
    y = jnp.sum(windows * x["weight"].astype(F32), axis=-1) + x.get("bias", 0)
    return where_rows(live, _activate(y, activation)).astype(x["x"].dtype)


def _extend(history: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.concatenate([history.astype(F32), value.astype(F32)[..., None]], axis=-1)


def conv_decode(*, activation: str | None, **x: jax.Array) -> Results:
    state, slots = x["conv_state"], x["slots"]
    windows = _extend(take(state, slots), x["x"])
    out = _convolve(windows, is_live(slots, state), x, activation)
    return {"out": out, "conv_state": put(state, slots, windows[..., 1:])}


def conv_prefill(*, activation: str | None, **x: jax.Array) -> Results:
    state, slots, tokens = x["conv_state"], x["slots"], len(x["x"])
    if not len(slots):
        return {"out": jnp.zeros_like(x["x"]), "conv_state": state}
    width, bounds = state.shape[2] + 1, jnp.clip(x["cu_seqlens"], 0, tokens)
    starts, ends = bounds[:-1], jnp.maximum(bounds[:-1], bounds[1:])
    history = take(state, slots)
    history = where_rows(x["fresh"] == 0, history) if "fresh" in x else history

    def inputs(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """A sequence's input at a packed place, which before its start is its history."""
        since = place - starts[sequence]
        old = history[sequence, :, jnp.clip(since + width - 1, 0, width - 2)]
        return where_rows(since >= 0, take_tokens(x["x"], place).astype(F32), old.astype(F32))

    token, rows = jnp.arange(tokens), jnp.arange(len(slots))
    owner = jnp.minimum(jnp.searchsorted(ends, token, side="right"), len(slots) - 1)
    live = (token >= starts[owner]) & (token < ends[owner]) & is_live(slots[owner], state)
    windows = jnp.stack([inputs(owner, token - back) for back in reversed(range(width))], axis=-1)
    last = jnp.stack([inputs(rows, ends - back) for back in range(width - 1, 0, -1)], axis=-1)
    return {"out": _convolve(windows, live, x, activation), "conv_state": put(state, slots, last)}


def conv_verify(*, activation: str | None, **x: jax.Array) -> Results:
    state, drafts, slots, tokens = x["conv_state"], x["conv_drafts"], x["slots"], len(x["x"])
    places, present = draft_places(x, tokens, drafts.shape[1])
    present &= is_live(slots, state)[:, None]
    values, history = take_tokens(x["x"], places), take(state, slots).astype(F32)
    windows: list[jax.Array] = []
    for t in range(drafts.shape[1]):
        parent = x["parents"][:, t] if "parents" in x else jnp.full_like(slots, t - 1)
        before = history
        for s in range(t):
            before = where_rows(parent == s, windows[s][..., 1:], before)
        windows.append(_extend(before, values[:, t]))
    out = _convolve(jnp.stack(windows, axis=1), present, x, activation)
    index = targets(drafts, slots[:, None], present), jnp.arange(drafts.shape[1])
    drafts = drafts.at[index].set(values.astype(drafts.dtype), mode="drop")
    return {
        "out": put_tokens(out, places, present, tokens),
        "conv_state": state,
        "conv_drafts": drafts,
    }


def conv_commit(**x: jax.Array) -> Results:
    state, drafts, slots = x["conv_state"], x["conv_drafts"], x["slots"]
    pending = jnp.minimum(take(x["cursors"], slots)[:, 0, DRAFTS], drafts.shape[1])
    path, keep = accepted_path(x["accepted"], pending, drafts.shape[1])
    kept = drafts.at[slots[:, None], path].get(mode="clip").swapaxes(1, 2).astype(state.dtype)
    taps = keep.sum(axis=1)[:, None, None] + jnp.arange(state.shape[2])
    shifted = jnp.take_along_axis(jnp.concatenate([take(state, slots), kept], axis=2), taps, axis=2)
    return {
        "conv_state": put(state, slots, shifted),
        "conv_drafts": drafts,
        "cursors": x["cursors"],
    }


def gated_norm(*, norm: GatedNorm, centered: bool, gate_first: bool, **x: jax.Array) -> Results:
    gate = _activate(x["gate"].astype(F32), norm.activation) if "gate" in x else 1.0
    y = x["x"].astype(F32) * (gate if gate_first else 1.0)
    y = y - y.mean(axis=-1, keepdims=True) if centered else y
    y = y * lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + norm.eps) * x["weight"]
    return {"out": ((y + x.get("bias", 0)) * (1.0 if gate_first else gate)).astype(x["x"].dtype)}


def fused_decode(*, rule: Rule, norm: GatedNorm, **x: jax.Array) -> Results:
    """Nothing is rounded between the three stages."""
    bias = {"bias": x["conv_bias"]} if "conv_bias" in x else {}
    held = {"conv_state": x["conv_state"], "slots": x["slots"], "weight": x["conv_weight"]}
    conv = conv_decode(activation="silu", x=x["qkv"].astype(F32), **held, **bias)
    recur = ring.replay_decode if "cursors" in x else recurrence.decode
    step = recur(rule=rule, out_dtype=F32, **x | {"qkv": conv["out"]})
    inputs = {"x": step["out"], "gate": x["z"][:, None], "weight": x["norm_weight"]}
    out = gated_norm(norm=norm, centered=False, gate_first=False, **inputs)["out"]
    out = where_rows(is_live(x["slots"], x["pool"]), out).astype(x["qkv"].dtype)
    return conv | step | {"out": out}
