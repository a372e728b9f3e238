"""jaxgdn's side of each suite. The JAX and torch front ends take the same calls."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgdn._bench import passes
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import ACCEPTED, CONV, DRAFTS, HIDDEN, HISTORIES, MODEL_HIDDEN, RING, Case
from jaxgdn._core.backends import BackendName
from pallas_kernels.spec import CHUNK


@dataclasses.dataclass
class Workload:
    """A cycle of `rounds`. A round is one `step` for each of `slots`, and then `end_round`."""

    state: Any
    inputs: Any
    slots: list[Any]
    #: (state, inputs, slots) -> (output, state)
    step: Callable[[Any, Any, Any], tuple[Any, Any]]
    rounds: int = 1
    end_round: Callable[[Any], Any] = lambda state: state
    #: The layers that one `step` runs. Times are for one.
    depth: int = 1


def decode(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    (pool, slots), api = arrays.pool(case), arrays.api

    def step(pool: Any, tokens: Any, slots: Any) -> Any:
        return api.decode(*tokens, pool, slots, backend=backend)

    return Workload(pool, arrays.tokens(case, case.batch), [*map(arrays.of, slots)], step)


def replay(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    (cache, slots), tokens, api = _cache(case, arrays), arrays.tokens(case, case.batch), arrays.api

    def step(cache: Any, tokens: Any, slots: Any) -> Any:
        return api.replay_decode(*tokens, cache, slots, backend=backend)

    return Workload(cache, tokens, [*map(arrays.of, slots)], step, RING)


def verify(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    """One commit serves all layers, as in SGLang, unless the variant says otherwise.

    "ragged" packs rows of 1 to 4 drafts and accepts them all; "padded" gives those rows 4 each.
    """
    (cache, slots), api = _cache(case, arrays), arrays.api
    uneven = 1 + np.arange(case.batch) % DRAFTS
    lengths = uneven if case.variant == "ragged" else np.full(case.batch, DRAFTS)
    counts = uneven if case.variant in ("ragged", "padded") else np.full(case.batch, ACCEPTED)
    cu_seqlens, accepted = arrays.of(np.cumsum([0, *lengths])), arrays.of(counts)
    every = arrays.of(slots.ravel()), arrays.of(np.tile(counts, case.layers))
    each_layer = case.variant == "commit-each-layer"

    def step(cache: Any, tokens: Any, slots: Any) -> Any:
        out, cache = api.verify(
            *tokens, cache, slots, cu_seqlens, max_draft=DRAFTS, backend=backend
        )
        return out, api.commit(cache, slots, accepted, backend=backend) if each_layer else cache

    def end_round(cache: Any) -> Any:
        return cache if each_layer else api.commit(cache, *every, backend=backend)

    tokens = arrays.tokens(case, int(lengths.sum()))
    return Workload(cache, tokens, [*map(arrays.of, slots)], step, len(HISTORIES), end_round)


def layer(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    """Conv, recurrence and gated norm."""
    replays, heads, api = case.variant == "replay", case.heads, arrays.api
    state, slots = _cache(case, arrays) if replays else arrays.pool(case)
    qkv, a, b, A_log, dt_bias = arrays.tokens(case, case.batch)
    z, conv_weight = arrays.normal(case.batch, heads.HV, heads.V), arrays.normal(heads.width, CONV)
    inputs = qkv, z, a, b, conv_weight, A_log, dt_bias, arrays.normal(heads.V)

    def step(states: Any, inputs: Any, slots: Any) -> Any:
        out, *states = api.fused_decode(*inputs, *states, slots, backend=backend)
        return out, states

    states = [arrays.normal(slots.size + 1, heads.width, CONV - 1), state]
    return Workload(states, inputs, [*map(arrays.of, slots)], step, RING if replays else 1)


def between_projections(case: Case, arrays: Arrays, inner: Workload) -> Workload:
    """Puts a layer's step, whose inputs begin with qkv, z, a and b, where a model has it."""
    heads, hidden = case.heads, arrays.normal(case.batch, HIDDEN)
    values = heads.HV * heads.V
    edges = [*itertools.accumulate((heads.width, values, heads.HV, heads.HV), initial=0)]
    layers = [
        (slots, arrays.normal(edges[-1], HIDDEN) / 50, arrays.normal(HIDDEN, values) / 50)
        for slots in inner.slots
    ]

    def step(state: Any, inputs: Any, layer: Any) -> Any:
        slots, w_in, w_out = layer
        merged = hidden @ w_in.T
        qkv, z, a, b = (merged[:, start:end] for start, end in itertools.pairwise(edges))
        z = z.reshape(-1, heads.HV, heads.V)
        out, state = inner.step(state, (qkv, z, a, b, *inputs[4:]), slots)
        return out.reshape(-1, values) @ w_out.T, state

    return dataclasses.replace(inner, slots=layers, step=step)


def projected(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    return between_projections(case, arrays, layer(case, arrays, backend))


def model(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    """Whole layers from JAX, each with its own weights and state, and feeding the next."""
    api, ring = arrays.api, RING if case.has("replay") else None
    first = api.Layer.random(jax.random.key(0), MODEL_HIDDEN)
    layers = [jax.tree.map(jnp.copy, first) for _ in range(case.layers)]
    kind = {"checkpoint_dtype" if case.state == "int8" else "dtype": case.state}
    states = [x.init_state(case.batch, ring_length=ring, **kind) for x in layers]
    caches = (_staggered(case, arrays, x.recurrent, np.arange(case.batch)) for x in states)
    states = [dataclasses.replace(x, recurrent=y) for x, y in zip(states, caches, strict=True)]
    rows = [arrays.of(arrays.rng.permutation(case.batch))]
    if case.has("prefill"):
        rows.append(arrays.of(case.offsets))
    run = api.Layer.prefill if case.has("prefill") else api.Layer.decode
    dispatcher = api.Dispatcher(backend, backend)

    def step(states: Any, inputs: Any, rows: Any) -> Any:
        (x, layers), new = inputs, []
        for layer, state in zip(layers, states, strict=True):
            x, state = run(layer, x, state, *rows, dispatcher=dispatcher)
            new.append(state)
        return x, new

    hidden = arrays.normal(case.batch * case.length, MODEL_HIDDEN)
    return Workload(states, (hidden, layers), [rows], step, ring or 1, depth=case.layers)


def prompt_conv(case: Case, arrays: Arrays, causal_conv1d_fn: Callable[..., Any]) -> Workload:
    """The conv of a prefill, which jaxgdn.torch and SGLang offer under one signature."""
    width, lengths = case.heads.width, [case.length] * case.batch
    x, taps = arrays.normal(sum(lengths), width), arrays.normal(width, CONV)
    slots = 1 + arrays.rng.permutation(case.layers * case.batch).reshape(case.layers, -1)
    cu_seqlens, started = arrays.of(np.cumsum([0, *lengths])), arrays.of([1] * case.batch, "bool")

    def step(state: Any, x: Any, layer: Any) -> Any:
        slots, saves = layer
        rows = cu_seqlens, lengths, slots, started
        return causal_conv1d_fn(x.T, taps, None, state, *rows, **saves), state

    state = arrays.normal(slots.size + 1, width, CONV - 1)
    return Workload(state, x, _with_saves(case, arrays, slots), step)


def conv(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    function = functools.partial(arrays.api.causal_conv1d_fn, backend=backend)
    return prompt_conv(case, arrays, function)


def prefill(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    (pool, slots), api = arrays.pool(case), arrays.api
    cu_seqlens = arrays.of(case.offsets)
    options = {
        "lower_bound": case.lower_bound,
        "beta_scale": 1.0 + case.has("reflecting"),
        "chunk_states": case.has("states"),
        "backend": backend,
    }

    def step(pool: Any, tokens: Any, layer: Any) -> Any:
        slots, saves = layer
        out, pool, *states = api.prefill(*tokens, pool, slots, cu_seqlens, **saves, **options)
        return (out, *states), pool

    tokens = arrays.tokens(case, sum(case.lengths))
    return Workload(pool, tokens, _with_saves(case, arrays, slots), step)


def _with_saves(case: Case, arrays: Arrays, slots: np.ndarray) -> list[Any]:
    """Each layer's slots and keywords. To "save" cuts inside a chunk, into another's slots."""
    if not case.has("save"):
        return [(arrays.of(own), {}) for own in slots]
    cuts = arrays.of([case.length // 2 + CHUNK // 3] * case.batch)
    return [
        (arrays.of(own), {"save_at": cuts, "save_slots": arrays.of(others)})
        for own, others in zip(slots, np.roll(slots, 1, axis=0), strict=True)
    ]


def with_gradients(case: Case, arrays: Arrays, function: Callable[..., Any]) -> Workload:
    """For a `function` of q, k, v, g and beta, whose first result is the output."""
    inputs = passes.inputs(case, arrays)
    d_out = arrays.normal(*inputs["v"].shape)
    return Workload(None, (inputs, d_out), [None], passes.both(arrays.torch, function))


def training(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    options = passes.options(case, arrays) | {"backend": backend}
    return with_gradients(case, arrays, functools.partial(arrays.api.gated_delta_rule, **options))


def expert_ids(case: Case, arrays: Arrays) -> Any:
    """Distinct experts for each token, evenly loaded; or one expert for everything."""
    experts, top = case.experts
    first = arrays.rng.integers(experts, size=(case.batch, 1))
    gaps = arrays.rng.integers(1, experts // top, (case.batch, top))
    ids = (first + np.cumsum(gaps, axis=1)) % experts
    return arrays.of(ids * (case.variant != "one-expert"))


def moe(case: Case, arrays: Arrays, backend: BackendName) -> Workload:
    """The ids come fresh from the router, so they are left in the L2 cache."""
    (experts, top), api, ids = case.experts, arrays.api, expert_ids(case, arrays)
    inputs: tuple[Any, ...] = (ids,)
    function = functools.partial(api.moe_permute_prepare, num_experts=experts)
    if case.variant == "route":
        inputs = (arrays.normal(case.batch, experts, dtype="float32"),)
        function = functools.partial(api.route, top_k=top)
    elif case.variant == "permute":
        inputs = arrays.normal(case.batch, HIDDEN), ids
        function = functools.partial(api.moe_permute, num_experts=experts)
    elif case.variant == "unpermute":
        rows, weights = arrays.normal(case.batch * top, HIDDEN), arrays.normal(case.batch, top)
        inputs, function = (rows, function(ids)[1], ids, weights), api.moe_unpermute
    return Workload(None, inputs, [None], lambda _, x, __: (function(*x, backend=backend), None))


def _cache(case: Case, arrays: Arrays) -> tuple[Any, np.ndarray]:
    pool, slots = arrays.pool(case)
    options: dict[str, Any] = {
        "num_key_heads": case.heads.H,
        "ring_length": RING,
        "kda": case.heads.kda,
    }
    options |= {"checkpoint_dtype": "int8"} if case.state == "int8" else {}
    return _staggered(case, arrays, arrays.api.ReplayCache.create(pool, **options), slots), slots


def _staggered(case: Case, arrays: Arrays, cache: Any, slots: np.ndarray) -> Any:
    """Spreads the rings' lengths evenly over those of a cycle, if the case asks for that."""
    if not case.staggered:
        return cache
    lengths = HISTORIES if case.suite == "verify" else range(RING)
    cursors = np.zeros(cache.cursors.shape)
    phases = arrays.rng.permutation(slots.size).reshape(*slots.shape, 1) % len(lengths)
    cursors[slots, :, 0] = np.array(lengths)[phases]
    return dataclasses.replace(cache, cursors=arrays.of(cursors))


BUILDERS = {
    f.__name__: f
    for f in (decode, replay, verify, layer, projected, model, conv, prefill, training, moe)
}
