import numpy as np
import oracle
import pytest
from helpers import (
    TOLERANCE,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    ints,
    offsets,
    qwen,
    true_pool,
)
from oracle import Oracle

import jaxgdn
from jaxgdn._ops.recurrent.prefill import normed_prefill
from pallas_kernels.spec import GatedNorm, NormGate, Rule, Saves, Tokens

GPU = "mosaic", "mosaic-fused", "mosaic-split"
NO_SAVES, SILU, SIGMOID = Saves(None, None), GatedNorm(1e-6, "silu"), GatedNorm(1e-5, "sigmoid")
both_gates = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])


def gate_for(model, count, dtype=None):
    z = model.normal(count, model.HV, model.V, dtype=dtype or model.dtype)
    return NormGate(z, model.normal(1, model.V, dtype=dtype or model.dtype))


def run(tokens, gate, pool, slots, cu, backend, saves=NO_SAVES, norm=SILU, **options):
    operands = Tokens(*tokens), gate, pool, slots, cu, None
    return normed_prefill(
        *operands, saves=saves, rule=Rule(), norm=norm, backend=backend, **options
    )


def check(model, lengths, slots, backend, saves=NO_SAVES, gate_dtype=None):
    """Two tokens before the sequences and three after are in none. Their gates are NaN."""
    count, cu, norm = sum(lengths) + 5, offsets(*lengths) + 2, SIGMOID if model.kda else SILU
    tokens, gate, pool = model.tokens(count), gate_for(model, count, gate_dtype), model.pool(6)
    truth, saved = Oracle(pool), Oracle(pool)
    want = oracle.gated_norm(truth.prefill(tokens, slots, cu), *gate, *norm)
    for row, (length, slot) in enumerate(zip(*saves, strict=True) if saves[0] is not None else ()):
        saved.prefill(tokens, slots[row : row + 1], cu[row] + ints(0, length))
        truth.pool[slot] = saved.pool[slots[row]]
    padding = ~want.any(axis=(1, 2))
    gate.z[padding] = np.nan
    out, new = run(tokens, gate, pool, slots, cu, backend, saves, norm)
    assert out.dtype == tokens[0].dtype and padding.sum() >= 5 and not out[padding].any()
    assert_close(out, want, TOLERANCE)
    assert_close(new, truth.pool, TOLERANCE)


@backends("xla", "interpret", "interpret-fused", "mosaic")
def test_matches_the_float64_loop(backend):
    check(qwen(K=64), [5, 3, 150], ints(3, -1, 0), backend)


@backends("interpret-fused", "mosaic")
def test_kda(backend):
    check(qwen(HV=1, K=64, V=64, kda=True), [150, 3], ints(1, -1), backend)


@backends("interpret-split", "mosaic")
def test_a_norm_with_a_launch_of_its_own(backend):
    check(qwen(HV=1, K=64, V=64), [70, 3], ints(1, -1), backend, gate_dtype="float32")


@backends(*GPU)
@both_gates
def test_long_sequences_with_saves(kda, backend):
    model, saves = qwen(H=2, HV=6, kda=kda, dtype="float16"), Saves(ints(700, 0, 64), ints(1, 3, 5))
    check(model, [1500, 0, 641], ints(4, 2, 0), backend, saves)


@backends("mosaic")
@pytest.mark.parametrize(
    "model",
    [qwen(K=96, V=192), qwen(K=192), qwen(K=256, kda=True), qwen(V=64)],
    ids=str,
)
def test_other_head_sizes(model, backend):
    check(model, [200, 0, 71], ints(4, 2, 0), backend)


@backends("mosaic")
@both_gates
def test_long_and_short_sequences_with_more_heads_than_sms(kda, backend):
    model = qwen(H=32 if kda else 16, HV=32, kda=kda)
    check(model, [64, 400, 1, 377, 20], ints(4, 2, 0, 1, 3), backend)


@backends("mosaic")
@both_gates
def test_a_sequence_has_the_same_bits_in_every_form(kda, backend):
    """Alone it is scanned, among short ones it is long, and among its like it is fused."""
    model = qwen(H=16, HV=16, kda=kda)
    tokens, gate, pool = model.tokens(3600), gate_for(model, 3600), model.pool(12)

    def first(*lengths):
        *own, z = (x[: sum(lengths)] for x in (*tokens[:3], gate.z))
        operands = (*own, *tokens[3:]), gate._replace(z=z), pool, ints(*range(len(lengths)))
        return run(*operands, offsets(*lengths), backend, deterministic=True)[0][:300]

    assert_same_bits(first(300, *[9] * 11), first(300))
    assert_same_bits(first(*[300] * 12), first(300))


@backends("xla")
def test_a_cache_is_flushed_first_and_a_saved_ring_emptied(backend):
    model = qwen(HV=1, K=64, V=64, dtype="float32")
    cache = cache_for(model, 2, 4)
    _, cache = jaxgdn.replay_decode(*model.tokens(2), cache, ints(0, 1), backend=backend)
    truth, tokens, gate = Oracle(true_pool(cache)), model.tokens(9), gate_for(model, 9)
    out, cache = run(tokens, gate, cache, ints(0), offsets(9), backend, Saves(ints(9), ints(1)))
    assert_close(out, oracle.gated_norm(truth.prefill(tokens, ints(0), offsets(9)), *gate))
    assert_close(true_pool(cache), truth.pool[[0, 0]])


@pytest.mark.parametrize(
    ("z", "weight", "activation", "message"),
    [(4, 64, "silu", "`z`"), (3, 32, "silu", "`norm_weight`"), (3, 64, "relu", "`activation`")],
)
def test_bad_input_is_named(z, weight, activation, message):
    model = qwen(HV=1, K=64, V=64)
    gate = NormGate(model.normal(z, 1, 64), model.normal(1, weight))
    operands = model.tokens(3), gate, model.pool(1), ints(0), offsets(3)
    with pytest.raises(ValueError, match=message):
        run(*operands, "xla", norm=GatedNorm(1e-6, activation))
