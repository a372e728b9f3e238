"""The kernels without Hopper's instructions. JAXGDN_EMULATE runs all other GPU tests on them too.

"interpret-portable" builds for a GPU with no clusters and 99 KiB of shared memory.
"""

import oracle
import pytest
from helpers import (
    TOLERANCE,
    Model,
    assert_close,
    backends,
    cache_for,
    ints,
    offsets,
    qwen,
    true_pool,
)
from oracle import Oracle

import jaxgdn

portable = backends("interpret-portable", "mosaic-portable")


@portable
def test_drafts_overwrite_keys_only_after_the_whole_group_has_folded(backend):
    model = Model(HV=2, K=128, V=128)  # In 99 KiB, a float32 checkpoint comes in two slabs.
    cache, rows = cache_for(model, 1, 3), (ints(0), offsets(2))
    truth = Oracle(cache.pool)
    for _ in range(2):
        tokens = model.tokens(2)
        out, cache = jaxgdn.verify(*tokens, cache, *rows, max_draft=2, backend=backend)
        cache = jaxgdn.commit(cache, ints(0), ints(2), backend="xla")
        assert_close(out, truth.prefill(tokens, *rows))
    assert_close(true_pool(cache), truth.pool)


@portable
@pytest.mark.parametrize("ring", [False, True])
def test_the_whole_group_reads_the_conv_window_before_it_moves(ring, backend):
    model = Model(HV=3)
    (qkv, a, b, *gates), z, gain = model.tokens(1), model.normal(1, 3, 64), model.normal(64)
    taps, window = model.normal(model.width, 4), model.normal(1, model.width, 3)
    cache = cache_for(model, 1, 4)
    held = window, cache if ring else cache.pool
    inputs = qkv, z, a, b, taps, *gates, gain
    out, new, _ = jaxgdn.fused_decode(*inputs, *held, ints(0), backend=backend)
    filtered, moved = oracle.conv(window[0], qkv, taps)
    want = Oracle(cache.pool).decode((filtered, a, b, *gates), [0])
    assert_close(out, oracle.gated_norm(want, z[:, None], gain))
    assert_close(new[0], moved)


@portable
@pytest.mark.parametrize("kda", [False, True])
def test_prefill(kda, backend):
    model = qwen(HV=1, V=64, kda=kda)
    tokens, pool, rows = model.tokens(50), model.pool(2), (ints(1), offsets(50))
    truth = Oracle(pool)
    out, pool = jaxgdn.prefill(*tokens, pool, *rows, backend=backend)
    assert_close(out, truth.prefill(tokens, *rows), TOLERANCE)
    assert_close(pool, truth.pool, TOLERANCE)
