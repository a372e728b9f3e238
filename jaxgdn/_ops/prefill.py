"""Prefill, from packed tokens or from FLA's separate q, k, v and gates."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._contracts import Arg, Args
from jaxgdn._operation import Operation
from jaxgdn._ops.cache import ReplayCache, flush, updated
from jaxgdn._xla import prefill as xla
from jaxgdn._xla.indexing import clear
from pallas_kernels.prefill import chunked


def check(x: Args, **_: Any) -> None:
    if "qkv" in x:
        contracts.tokens(x)
    else:
        contracts.pool(x["pool"])
        HV, V, K = x["pool"].shape[1:]
        contracts.shape(x["v"], (None, HV, V), "[tokens, HV, V]")
        contracts.shape(x["q"], (x["v"].shape[0], None, K), "[tokens, H, K]")
        contracts.floats(x, "q", "k", "v", "g", "beta", "pool")
    contracts.flags(x, "fresh", contracts.sequences(x))


def check_batched(x: Args) -> None:
    """q, k, v, g and beta as FLA and SGLang take them, with a batch axis."""
    contracts.rank(x["q"], 4, "[B, T, H, K]")
    B, T, H, K = x["q"].shape
    contracts.shape(x["k"], (B, T, H, K), "[B, T, H, K]")
    contracts.shape(x["v"], (B, T, None, None), "[B, T, HV, V]")
    HV = x["v"].shape[2]
    contracts.head_groups(H, HV, f"`q` has H = {H} heads")
    gates = (B, T, HV, K) if x["g"].ndim == 4 else (B, T, HV)
    contracts.shape(x["g"], gates, "[B, T, HV] or [B, T, HV, K]")
    contracts.shape(x["beta"], (B, T, HV), "[B, T, HV]")
    for name in "kv":
        contracts.dtype(x[name], (x["q"].dtype_name,))
    if "cu_seqlens" in x:
        message = f"The batch size of `q` is expected to be 1 with `cu_seqlens`, got {B}"
        contracts.require(B == 1, message)
        contracts.indices(x["cu_seqlens"], (None,), "[sequences + 1]")


def fla_state_shape(x: Args, state_v_first: bool) -> tuple[int, int, int, int]:
    """Checks FLA's arguments, and returns [sequences, HV, V, K]."""
    check_batched(x)
    (B, _, HV, V), K = x["v"].shape, x["q"].shape[3]
    sequences = x["cu_seqlens"].size - 1 if "cu_seqlens" in x else B
    if "initial_state" in x:
        sizes, axes = ((V, K), "V, K") if state_v_first else ((K, V), "K, V")
        contracts.shape(x["initial_state"], (sequences, HV, *sizes), f"[N, HV, {axes}]")
    return sequences, HV, V, K


def _faults(x: Mapping[str, Any], **_: Any) -> None:
    _debug.distinct(x["slots"], x["pool"])
    _debug.packed(x["cu_seqlens"], (x["qkv"] if "qkv" in x else x["v"]).shape[0])


PREFILL = Operation(
    "prefill",
    check,
    {
        "mosaic-split": functools.partial(chunked.prefill, split=True),
        "mosaic": chunked.prefill,
        "xla": xla.prefill,
    },
    obstacle=chunked.obstacle,
    updates=("pool",),
    faults=_faults,
    prefers_split=chunked.prefers_split,
)


def flush_backend(backend: str) -> str:
    """The backend that flushes a cache before a prefill on `backend`."""
    return backend.removesuffix("-split")


def prefill(
    qkv: jax.Array,
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    pool: jax.Array | ReplayCache,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    fresh: jax.Array | None = None,
    *,
    chunk_states: bool = False,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """Advances packed sequences by any number of tokens each, 64 at a time.

    Args:
      qkv, a, b: As for `decode`, with the sequences packed along the first axis.
      pool: A pool, or a `ReplayCache`, whose `slots` are flushed first and lose their drafts.
      slots: [N] int32.
      cu_seqlens: [N + 1] int32. Sequence n has the tokens from cu_seqlens[n] to cu_seqlens[n + 1].
      fresh: [N] bool or int32. Where set, the sequence starts from zero whatever its slot holds.
      chunk_states: Whether to return the state before each chunk too, for prefix caching.
      backend: Also "mosaic-split", which shares a long sequence among SMs.

    Returns:
      The output [tokens, HV, V], and the new pool or cache. With `chunk_states` also
      [(tokens + 63 N) // 64, HV, V, K] in the dtype of `qkv`: ceil(length / 64) states for each
      sequence in turn, then zeros.
    """
    rule, cache = contracts.rule(scale, l2norm, lower_bound), None
    if isinstance(pool, ReplayCache):
        cache = flush(pool, slots, backend=flush_backend(backend), deterministic=deterministic)
        cursors = clear(cache.cursors, jnp.asarray(slots))
        cache, pool = updated(cache, {"cursors": cursors}), cache.pool
    x: dict[str, Any] = dict(qkv=qkv, a=a, b=b, A_log=A_log, dt_bias=dt_bias, pool=pool)
    x |= dict(slots=slots, cu_seqlens=cu_seqlens, fresh=fresh)
    results = PREFILL(x, backend, deterministic, rule=rule, chunk_states=bool(chunk_states))
    new = results["pool"] if cache is None else updated(cache, results)
    return (results["out"], new, results["states"]) if chunk_states else (results["out"], new)


def fla_chunk_gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    scale: float | None = None,
    initial_state: jax.Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: jax.Array | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Prefill with the signature of FLA's `chunk_gated_delta_rule`, and no pool.

    q and k are [B, T, H, K], v is [B, T, HV, V], and the log decay g and beta are [B, T, HV].
    States are [N, HV, K, V], unlike everywhere else in jaxgdn, unless `state_v_first`.

    Returns:
      The output in the shape of v, and the float32 final state or None.
    """
    x = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    given = x | {"initial_state": initial_state, "cu_seqlens": cu_seqlens}
    args = {n: Arg.of(n, y) for n, y in given.items() if y is not None}
    shape, (B, T) = fla_state_shape(args, state_v_first), v.shape[:2]

    def layout(state: jax.Array) -> jax.Array:
        return state if state_v_first else state.swapaxes(2, 3)

    x = {name: y.reshape(B * T, *y.shape[2:]) for name, y in x.items()}
    states = jnp.zeros(shape) if initial_state is None else layout(initial_state)
    x["pool"] = states.astype(jnp.float32)
    x["slots"] = jnp.arange(shape[0], dtype=jnp.int32)
    x["cu_seqlens"] = jnp.arange(B + 1, dtype=jnp.int32) * T if cu_seqlens is None else cu_seqlens
    rule = contracts.rule(scale, use_qk_l2norm_in_kernel, None)
    results = PREFILL(x, backend, deterministic, rule=rule, chunk_states=False)
    return results["out"].reshape(v.shape), layout(results["pool"]) if output_final_state else None
