"""Runs an operation one row at a time, for deterministic mode.

XLA picks the order of a sum from the shapes around it. A loop whose body always sees one row
gives that row the same arithmetic in every batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._xla.indexing import draft_places, put_tokens, take_tokens
from pallas_kernels.launch import Results

PER_TOKEN = ("qkv", "z", "a", "b")
PER_ROW = ("slots", "force_flush", "write_pos", "parents", "cu_seqlens")


def rowwise(function: Callable[..., Results], updates: Sequence[str]) -> Callable[..., Results]:
    """For decode, replay decode, fused decode, flush and verify."""

    def run(**arguments: Any) -> Results:
        count, ragged = arguments["slots"].size, "cu_seqlens" in arguments
        if not count:
            return function(**arguments)
        rows = {k: v[:, None] for k, v in arguments.items() if k in PER_TOKEN + PER_ROW}
        if ragged:
            tokens = arguments["qkv"].shape[0]
            places, present = draft_places(arguments, tokens, arguments["max_draft"])
            rows |= {k: take_tokens(arguments[k], places) for k in ("qkv", "a", "b")}
            rows["cu_seqlens"] = jnp.pad(present.sum(1, jnp.int32, keepdims=True), ((0, 0), (1, 0)))

        # A last row of padding keeps XLA from treating a batch of one as a special case.
        rows = {k: jnp.concatenate([v, jnp.full_like(v[:1], -1)]) for k, v in rows.items()}

        def one(i: jax.Array | int, held: Results) -> Results:
            inputs = {k: held[k] for k in updates if k in held} | {k: v[i] for k, v in rows.items()}
            return function(**arguments | inputs)

        def body(i: jax.Array, held: Results) -> Results:
            results = one(i, held)
            return results | {k: held[k].at[i].set(results[k]) for k in results if k not in updates}

        held = {k: arguments[k] for k in updates if k in arguments}
        if "qkv" in arguments:
            out = jax.eval_shape(lambda: one(0, held))["out"]
            held["out"] = jnp.zeros_like(arguments["qkv"], out.dtype, (count + 1, *out.shape))
        held = lax.fori_loop(0, count + 1, body, held)
        if "out" in held:
            out = held["out"][:count]
            held["out"] = put_tokens(out, places, present, tokens) if ragged else out[:, 0]
        return held

    return run
