"""Indices on the device: zeros that end the offsets are padding, and a mistake gives NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    TOLERANCE,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    compiled_backends,
    conv_inputs,
    conv_sequences,
    every_backend,
    ints,
    offsets,
    on_device,
    qwen,
    true_pool,
)
from oracle import Oracle, f64

import jaxgdn

every_prefill = backends(
    "xla", "interpret-fused", "interpret-split", "mosaic", "mosaic-fused", "mosaic-split"
)


def is_nan(x):
    """For each entry of the first axis. None may be so only in part."""
    nan = np.isnan(f64(x)).reshape(len(x), -1)
    assert (nan.all(axis=1) == nan.any(axis=1)).all()
    return nan.all(axis=1).astype(int).tolist()


@every_prefill
@pytest.mark.parametrize("cu", [(0, 20, 0, 0), (1, 1, 70, 0), (0, 0, 0, 0)])
def test_prefill_takes_offsets_that_end_in_zeros(cu, backend):
    model, slots, same = qwen(HV=1, K=64, V=64), ints(0, 2, 1), np.maximum.accumulate(cu)
    tokens, pool = model.tokens(72), model.pool(3)
    out, new = jaxgdn.prefill(*tokens, pool, slots, ints(*cu), backend=backend)
    oracle = Oracle(pool)
    assert_close(out, oracle.prefill(tokens, slots, same), TOLERANCE)
    assert_close(new, oracle.pool, TOLERANCE)
    assert not out[same[-1] :].any()
    assert_same_bits(new[1], pool[1])


@every_backend
def test_the_other_packed_operations_take_them_too(backend):
    model, slots, cu, same = Model(HV=1), ints(0, 2, -1, 1), ints(0, 1, 4, 0, 0), [0, 1, 4, 4, 4]
    tokens, cache = model.tokens(6), cache_for(model, 4, 4)
    out, _ = jaxgdn.verify(*tokens, cache, slots, cu, max_draft=3, backend=backend)
    assert_close(out, Oracle(cache.pool).verify(tokens, slots, same))

    x, weight, state, _ = conv_inputs(6)
    want, final = conv_sequences(x, weight, state, None, slots, same)
    out, new = jaxgdn.conv_prefill(x, weight, state, slots, cu, backend=backend)
    assert_close(out, want)
    assert_same_bits(new, final)
    drafts = np.zeros((4, 3, len(weight)), np.float32)
    assert_close(jaxgdn.conv_verify(x, weight, state, drafts, slots, cu, backend=backend)[0], want)


@every_prefill
def test_unsound_offsets_spoil_a_prefills_own_rows(backend, interpreter):
    model = qwen(HV=1, K=64, V=64)
    tokens, pool = model.tokens(6), model.pool(4)
    out, new = jaxgdn.prefill(*tokens, pool, ints(0, 1), on_device(0, 2, 9), backend=backend)
    assert (is_nan(out), is_nan(new)) == ([0, 0, 1, 1, 1, 1], [0, 1, 0, 0])
    assert_close(out[:2], Oracle(pool).prefill(tokens, [0], [0, 2])[:2], TOLERANCE)
    _, new = jaxgdn.prefill(*tokens, pool, ints(0, 1), on_device(0, 5, 2), backend=backend)
    assert is_nan(new) == [0, 1, 0, 0]
    interpreter.clear()  # The tokens after the last offset are also the first row's.


@every_backend
def test_unsound_offsets_spoil_the_convs_own_rows(backend):
    x, weight, state, _ = conv_inputs(6)
    out, new = jaxgdn.conv_prefill(x, weight, state, [0, 1], on_device(0, 2, 9), backend=backend)
    assert (is_nan(out), is_nan(new)) == ([0, 0, 1, 1, 1, 1], [0, 1, 0, 0])


#: Rows of two tokens that save soundly, too late, too early, and to their own slot; and padding.
SAVING_ROWS = ints(0, 1, 2, 3, -1), offsets(2, 2, 2, 2, 2)
BAD_SAVES = {"save_at": (1, 3, -1, 1, 7), "save_slots": (4, 5, 6, 3, 7)}
SPOILED = [0, 0, 0, 1, 0, 1, 1, 0]


@every_prefill
def test_an_impossible_save_is_nan(backend):
    model, saves = qwen(HV=1, K=64, V=64), {k: on_device(*x) for k, x in BAD_SAVES.items()}
    _, new = jaxgdn.prefill(
        *model.tokens(10), model.pool(8), *SAVING_ROWS, **saves, backend=backend
    )
    assert is_nan(new) == SPOILED


@every_backend
def test_an_impossible_save_of_the_conv_is_nan(backend):
    (x, weight, state, _), saves = conv_inputs(10), {k: on_device(*x) for k, x in BAD_SAVES.items()}
    state = np.concatenate([state, state])
    _, new = jaxgdn.conv_prefill(x, weight, state, *SAVING_ROWS, **saves, backend=backend)
    assert is_nan(new) == SPOILED


def eight_bits(model, slots):
    options = {"num_key_heads": model.H, "ring_length": 8, "checkpoint_dtype": "int8"}
    return jaxgdn.ReplayCache.create(model.pool(slots), **options)


@compiled_backends
def test_an_8_bit_cache_keeps_the_nan(backend):
    model, saves = qwen(HV=1), {k: on_device(*x) for k, x in BAD_SAVES.items()}
    cache, slots = eight_bits(model, 8), np.arange(8)
    _, new = jaxgdn.prefill(*model.tokens(10), cache, *SAVING_ROWS, **saves, backend=backend)
    assert is_nan(jaxgdn.read_states(new, slots)) == SPOILED
    new = jaxgdn.commit(cache, [1, 2], on_device(1, 0), backend=backend)
    assert is_nan(jaxgdn.read_states(jaxgdn.flush(new, slots, backend=backend), [1, 2])) == [1, 0]


@every_backend
@pytest.mark.parametrize("tree", [False, True])
def test_drafts_that_cannot_be_verified_give_nan(tree, backend):
    """Too many, sound, padding with too many, and then past the tokens or with a later parent."""
    model, slots, cu = Model(HV=1), ints(2, 0, -1, 1), on_device(0, 3, 5, 8, 10 if tree else 11)
    parents = on_device([-1, 0], [-1, 0], [1, 1], [-1, 1]) if tree else None
    options, spoiled = (
        {"parents": parents, "backend": backend},
        [1, 1, 1, 0, 0, 0, 0, 0, 1 - tree, 1],
    )
    tokens, cache = model.tokens(10), cache_for(model, 3, 4)
    out, new = jaxgdn.verify(*tokens, cache, slots, cu, max_draft=2, **options)
    assert is_nan(out) == spoiled and not out[5:8].any()
    assert_close(out[3:5], Oracle(cache.pool).verify(tokens, [0], [3, 5])[3:5])
    assert_same_bits(true_pool(new), cache.pool)

    x, weight, state, _ = conv_inputs(10)
    drafts = np.zeros((4, 2, len(weight)), np.float32)
    out, _ = jaxgdn.conv_verify(x, weight, state, drafts, slots, cu, **options)
    assert is_nan(out) == spoiled and not out[5:8].any()


@every_backend
@pytest.mark.parametrize(
    ("accepted", "spoiled"),
    [
        ((3, 4, -1, 2, 3, 9), [0, 1, 1, 0, 1]),
        (([0, 1], [0, 3], [0, 2], [0, 2], [1, -1], [9, 9]), [0, 1, 1, 0, 1]),
    ],
    ids=["counts", "paths"],
)
def test_a_commit_of_what_was_not_verified_spoils_the_state(accepted, spoiled, backend):
    """Three chains, two trees whose last draft branches off, and padding."""
    model, slots, cu = Model(HV=1), ints(0, 1, 2, 3, 4, -1), offsets(*[3] * 6)
    parents = ints(*[[-1, 0, 1]] * 3, *[[-1, 0, 0]] * 3)
    tokens, cache = model.tokens(18), cache_for(model, 5, 4)
    _, cache = jaxgdn.verify(
        *tokens, cache, slots, cu, max_draft=3, parents=parents, backend=backend
    )
    (x, weight, _, _), state = conv_inputs(18), model.normal(5, 130, 3)
    drafts = np.zeros((5, 3, 130), np.float32)
    _, drafts = jaxgdn.conv_verify(x, weight, state, drafts, slots, cu, parents=parents)

    accepted = on_device(*accepted)
    state = jaxgdn.conv_commit(state, drafts, cache, slots, accepted, backend=backend)
    assert is_nan(state) == spoiled
    cache = jaxgdn.commit(cache, slots, accepted, backend=backend)
    out, _ = jaxgdn.replay_decode(*model.tokens(5), cache, slots[:5], backend=backend)
    assert is_nan(out) == spoiled


@pytest.mark.parametrize("as_given", [ints, lambda *x: list(x)], ids=["numpy", "list"])
def test_indices_on_the_host_are_checked_under_jit_too(as_given):
    model = Model(K=8, V=8)
    tokens, cache = model.tokens(6), cache_for(model, 2, 8)
    with pytest.raises(ValueError, match="duplicate live slot: 0"):
        jax.jit(lambda pool: jaxgdn.prefill(*tokens, pool, as_given(0, 0), [0, 3, 6]))(cache.pool)
    verify = functools.partial(jaxgdn.verify, *tokens, slots=[0], max_draft=4)
    with pytest.raises(ValueError, match="6 tokens, more than `max_draft` = 4"):
        jax.jit(lambda cache: verify(cache, cu_seqlens=as_given(0, 6)))(cache)
    _, cache = verify(cache, cu_seqlens=[0, 3], parents=[[-1, 0, 0, 0]])
    with pytest.raises(ValueError, match="no path from a root"):
        jaxgdn.commit(cache, [0], as_given(3))


@compiled_backends
def test_a_cursor_out_of_range_gives_nan_wherever_it_is_read(backend):
    model = Model(HV=1)
    cache, slots = cache_for(model, 2, 4, fill=0.0), ints(0, 1)
    cache = dataclasses.replace(cache, cursors=cache.cursors.at[1, :, 0].set(5))
    out, _ = jaxgdn.verify(
        *model.tokens(2), cache, slots, offsets(1, 1), max_draft=1, backend=backend
    )
    assert is_nan(out) == is_nan(jaxgdn.flush(cache, slots, backend=backend).pool) == [0, 1]
    assert is_nan(jaxgdn.read_states(cache, slots, backend=backend)) == [0, 1]


@every_prefill
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_a_later_token_cannot_spoil_a_saved_prefix(kda, backend):
    model, rows = qwen(HV=1, K=64, V=64, kda=kda), (ints(0), offsets(60))
    tokens, pool, saves = model.tokens(60), model.pool(2), {"save_at": [40], "save_slots": [1]}
    oracle = Oracle(pool)
    oracle.prefill(tokens, *rows, **saves)
    tokens[0][50, -1] = jnp.inf
    _, pool = jaxgdn.prefill(*tokens, pool, *rows, **saves, backend=backend)
    assert_close(pool[1], oracle.pool[1], TOLERANCE)
