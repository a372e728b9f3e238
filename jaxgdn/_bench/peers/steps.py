"""Decode, verify and MoE routing through other libraries."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import ACCEPTED, CONV, DRAFTS, HISTORIES, RING, Case
from jaxgdn._bench.peers.libraries import Finder
from jaxgdn._bench.workloads import Workload, between_projections, expert_ids


def each_layer(
    arrays: Arrays, slots: np.ndarray, step: Callable[[Any], Any], **more: Any
) -> Workload:
    return Workload(None, None, [*map(arrays.of, slots)], lambda _, __, s: step(s), **more)


def split_heads(case: Case, qkv: Any, rows: int) -> list[Any]:
    """Views of q, k and v as [rows, tokens, heads, size]."""
    heads = case.heads
    shapes = (heads.H, heads.K), (heads.H, heads.K), (heads.HV, heads.V)
    parts = qkv.unflatten(0, (rows, -1)).split([count * size for count, size in shapes], dim=-1)
    return [x.unflatten(-1, shape) for x, shape in zip(parts, shapes, strict=True)]


def _packed_step(case: Case, arrays: Arrays, find: Finder, pool: Any) -> tuple[Any, Any, int]:
    """qkv, a and b; SGLang's plain or replay decode, of those and slots; its cycle length."""
    heads, kda = case.heads, case.heads.kda
    qkv, a, b, A_log, dt_bias = arrays.tokens(case, case.batch)
    out, scale = arrays.normal(case.batch, 1, heads.HV, heads.V), heads.K**-0.5
    if case.suite != "replay" and case.variant != "replay":
        decode = find(f"fused_recurrent_{'kda' if kda else 'gated_delta_rule'}_packed_decode")
        fixed = A_log, dt_bias.flatten(), scale, pool, out
        return (qkv, a.flatten(1), b), lambda x, slots: decode(*x, *fixed, slots, True), 1

    replay = find("fused_recurrent_linear_replayssm_decode")
    d, k = (
        arrays.normal(len(pool), h, RING, size, dtype=case.floats) / 16
        for h, size in ((heads.HV, heads.V), (heads.H, heads.K))
    )
    g = -arrays.normal(len(pool), heads.HV, RING, *[heads.K] * kda, dtype="float32").abs() / 16
    phase = arrays.rng.permutation(max(case.batch, RING))[: case.batch]
    phase *= case.staggered
    cursors = [arrays.of((phase + i) % RING) for i in range(RING)]
    next_cursor = itertools.cycle(c for c in cursors for _ in range(case.layers))
    held = A_log, dt_bias, scale, pool, d, k, g, out

    def step(x: Any, slots: Any) -> Any:
        return replay(*x, *held, slots, next(next_cursor), None, True, kda)

    return (qkv, a, b), step, RING


def sglang_decode(case: Case, arrays: Arrays, find: Finder) -> Workload:
    pool, slots = arrays.pool(case)
    tokens, step, rounds = _packed_step(case, arrays, find, pool)
    return each_layer(arrays, slots, lambda slots: step(tokens, slots), rounds=rounds)


def sglang_layer(case: Case, arrays: Arrays, find: Finder) -> Workload:
    conv, norm, heads = find("causal_conv1d_update"), find("rms_norm_gated"), case.heads
    pool, slots = arrays.pool(case)
    (qkv, a, b), recur, rounds = _packed_step(case, arrays, find, pool)
    conv_state = arrays.normal(len(pool), heads.width, CONV - 1)
    taps = arrays.normal(heads.width, CONV)
    z, weight = arrays.normal(case.batch * heads.HV, heads.V), arrays.normal(heads.V)

    def step(_: Any, inputs: Any, slots: Any) -> Any:
        qkv, _, a, b = inputs  # Its norm would copy a projection's z, so it is given a dense one.
        qkv = conv(qkv, conv_state, taps, None, "silu", conv_state_indices=slots)
        out = recur((qkv, a, b), slots)[0].view(-1, heads.V)
        return norm(x=out, weight=weight, bias=None, z=z, is_rms_norm=True), None

    return Workload(None, (qkv, z, a, b), [*map(arrays.of, slots)], step, rounds)


def sglang_projected(case: Case, arrays: Arrays, find: Finder) -> Workload:
    return between_projections(case, arrays, sglang_layer(case, arrays, find))


def sglang_verify(case: Case, arrays: Arrays, find: Finder) -> Workload:
    """SGLang 1.0.1 as its server sets it up: bfloat16 rings with residuals, one commit in all."""
    fold, move = find("commit_gdn_replayssm_circular"), find("commit_gdn_replayssm_spec")
    verify, heads, B = find("gdn_replayssm_spec_decode"), case.heads, case.batch
    qkv, *gates = arrays.tokens(case, B * DRAFTS)
    q, k, v = (x[0] for x in split_heads(case, qkv, 1))
    pools = arrays.normal(case.layers, B + 1, heads.HV, heads.V, heads.K, dtype=case.floats)
    d, keys, d_low, k_low = (
        arrays.normal(case.layers, B, h, RING, heads.K) * 0 for h in (heads.HV, heads.H) * 2
    )
    g = arrays.normal(case.layers, B, heads.HV, RING, dtype="float32") * 0
    slots, accepted = arrays.of(1 + arrays.rng.permutation(B)), arrays.of([ACCEPTED] * B)
    out, cu_seqlens = v.clone(), arrays.of(np.arange(B + 1) * DRAFTS)
    sizes = {"max_cache_len": RING, "max_spec_len": DRAFTS}
    cursors = {
        "write_pos": arrays.of([0] * B),
        "cache_base": arrays.of([0] * B),
        "is_flush": arrays.of([0] * B, "int8"),
        "replay_indices": arrays.of(arrays.rng.permutation(B)),
        "null_block_id": -1,
    }

    def step(_: Any, __: Any, i: int) -> Any:
        held = pools[i], d[i], keys[i], g[i], d_low[i], k_low[i], None
        verify(
            q, k, v, *gates, *held, out, cu_seqlens, slots, launch_mode="verify", **sizes, **cursors
        )

    def commit(_: Any) -> None:
        shared = cursors | {"state_batch_indices": slots}
        move(num_accepted=accepted, fold_every_commit=case.state != "float32", **sizes, **shared)
        rings = {"d_cache": d, "k_cache": keys, "g_cache": g}
        residuals = {"d_residual_cache": d_low, "k_residual_cache": k_low}
        fold(checkpoint_state=pools, accept_lens=accepted, **rings, **residuals, **shared)

    return Workload(None, None, list(range(case.layers)), step, 3, commit)


def sglang_sort(case: Case, arrays: Arrays, find: Finder) -> Workload:
    prepare, ids = find("moe_permute_prepare"), expert_ids(case, arrays)
    return Workload(None, None, [None], lambda *_: prepare(ids, case.experts[0]))


def sglang_align(case: Case, arrays: Arrays, find: Finder, block: int) -> Workload:
    align, ids = find("moe_align_block_size"), _sglang_ids(case, arrays, find)
    return Workload(None, None, [None], lambda *_: align(ids(), block, case.experts[0]))


def sglang_align_single_token(case: Case, arrays: Arrays, find: Finder) -> Workload:
    """The align of its Marlin experts, at their smallest block. It needs ids that all differ."""
    align, ids = find("moe_align_single_token"), _sglang_ids(case, arrays, find)
    return Workload(None, None, [None], lambda *_: align(ids(), 8))


def _sglang_ids(case: Case, arrays: Arrays, find: Finder) -> Callable[[], Any]:
    """For `route` they come from the kernel that SGLang's `fused_topk` calls."""
    if not case.has("route"):
        ids = expert_ids(case, arrays)
        return lambda: ids
    (experts, top), gate = case.experts, find("moe_fused_gate")
    logits = arrays.normal(case.batch, experts, dtype="float32")
    bias = None
    try:
        gate(logits, bias, top, scoring_func="softmax")
    except AttributeError:  # 0.5.19 needs a bias.
        bias = logits.new_zeros(experts)
    return lambda: gate(logits, bias, top, scoring_func="softmax")[1]


def flashinfer_decode(case: Case, arrays: Arrays, find: Finder) -> Workload:
    decode, (pool, slots) = find("gated_delta_rule_decode_pretranspose"), arrays.pool(case)
    qkv, a, b, A_log, dt_bias = arrays.tokens(case, case.batch)
    q, k, v = split_heads(case, qkv, case.batch)
    inputs = q, k, v, None, A_log, a[:, None], dt_bias, b[:, None]
    options = {"output": v.clone(), "use_qk_l2norm": True, "initial_state": pool}
    return each_layer(arrays, slots, lambda s: decode(*inputs, initial_state_indices=s, **options))


def flashinfer_verify(case: Case, arrays: Arrays, find: Finder) -> Workload:
    """Its kernel folds as ours does. The caller moves its cursors, and that is not timed."""
    verify, entries = find("gated_delta_rule_mtp_ucache_flush"), find("RING_SLOTS")
    (pool, slots), heads, B = arrays.pool(case), case.heads, case.batch
    qkv, a, b, A_log, dt_bias = arrays.tokens(case, B * DRAFTS)
    q, k, v = (x.contiguous() for x in split_heads(case, qkv, B))
    phases, rounds = arrays.rng.permutation(B) * case.staggered, len(HISTORIES)
    histories = [arrays.of(np.take(HISTORIES, phases + i, mode="wrap")) for i in range(rounds)]
    history = itertools.cycle(h for h in histories for _ in range(case.layers))
    options = {
        "q": q,
        "k": k,
        "v": v,
        "b": b.view(B, DRAFTS, -1),
        "output": v.clone(),
        "initial_state_source": pool,
        "use_qk_l2norm_in_kernel": True,
        "scale": heads.K**-0.5,
        "k_cache": arrays.normal(len(pool), heads.H, entries, heads.K) / 16,
        "u_cache": arrays.normal(len(pool), heads.HV, entries, heads.V) / 16,
        "g_cache": -arrays.normal(len(pool), heads.HV, entries, dtype="float32").abs() / 16,
        "cache_base": arrays.of([0] * B),
        "restart_hist_on_flush": False,
    }

    def step(slots: Any) -> Any:
        gates = A_log, a.view(B, DRAFTS, -1), dt_bias
        return verify(*gates, initial_state_indices=slots, hist_len=next(history), **options)

    return each_layer(arrays, slots, step, rounds=rounds)
