"""`save_at` and `save_slots`: a sequence resumed from a saved slot continues as if uncut."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    ROUNDING,
    TOLERANCE,
    Model,
    assert_close,
    assert_same_bits,
    assert_updated_in_place,
    backends,
    cache_for,
    compiled_backends,
    conv_inputs,
    every_backend,
    ints,
    offsets,
    qwen,
    true_pool,
)
from jax import P
from oracle import Oracle, f64

import jaxgdn
from pallas_kernels.prefill.split import WIDEST_KEYS

CUTS, LENGTH = ints(0, 1, 2, 63, 64, 65, 100, 150), 150
ON_GPU = "mosaic", "mosaic-split", "mosaic-fused"
kinds = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])


def model_for(backend, **changes):
    """The model, and how close to float64 the backend comes on it."""
    if backend == "xla":
        return Model(**{"K": 16, "V": 8} | changes), 1e-5
    return qwen(**{"HV": 1 if backend == "interpret" else 2} | changes), TOLERANCE


def assert_slots_close(got, want, tolerance):
    for x, y in zip(f64(got), want, strict=True):
        assert_close(x, y, tolerance)


def after_the_cuts(cuts, length):
    """The places of the tokens after each row's cut, and their offsets."""
    rest = [np.arange(row * length + cut, (row + 1) * length) for row, cut in enumerate(cuts)]
    return np.concatenate(rest), offsets(*map(len, rest))


def check_resuming(backend, model, tolerance, cuts, length, **options):
    rows = np.arange(len(cuts), dtype=np.int32)
    tokens, pool = model.tokens(len(rows) * length), model.pool(2 * len(rows))
    packed = rows, offsets(*[length] * len(rows)), rows % 3 == 1
    saves = {"save_at": cuts, "save_slots": len(rows) + rows}
    reference, run = Oracle(pool, **options), functools.partial(jaxgdn.prefill, **options)
    want = reference.prefill(tokens, *packed, **saves)

    out, pool = run(*tokens, pool, *packed, **saves, backend=backend)
    assert_close(out, want, tolerance)
    assert_slots_close(pool, reference.pool, tolerance)

    rest, cu = after_the_cuts(cuts, length)
    tail = *(x[rest] for x in tokens[:3]), *tokens[3:]
    # The interpreter is slow, and resuming is an ordinary prefill.
    out, pool = run(*tail, pool, len(rows) + rows, cu, backend=backend.replace("interpret", "xla"))
    assert_close(out, want[rest], tolerance)
    assert_slots_close(pool[len(rows) :], reference.pool[rows], tolerance)


@backends("xla", "interpret", *ON_GPU, gpu_only=ON_GPU)
@kinds
def test_a_resumed_sequence_continues_as_if_uncut(backend, kda):
    cuts, length = (ints(0, 1, 63, 64, 65, 70), 70) if backend == "interpret" else (CUTS, LENGTH)
    check_resuming(backend, *model_for(backend, kda=kda), cuts, length)


@backends(*ON_GPU, gpu_only=ON_GPU)
@kinds
@pytest.mark.parametrize(("K", "V"), [(128, 128), (96, 192), (256, 64)])
def test_cuts_in_long_sequences(backend, kda, K, V):
    """With slow decay, so that a piece which started from the wrong state would show."""
    if backend == "mosaic-split":
        K = min(K, WIDEST_KEYS)
    model, cuts = qwen(kda=kda, K=K, V=V, log_rate=-6), ints(0, 1023, 1024, 1500, 2999, 3000)
    check_resuming(backend, model, TOLERANCE, cuts, 3000, beta_scale=2)


#: Rows that save at their end, at their start, to no slot (twice), as padding, and with no tokens,
#: once fresh.
EDGE_ROWS = ints(0, 1, 2, 3, -1, 4, 5), offsets(3, 2, 1, 1, 2, 0, 0), ints(0, 1, 0, 0, 0, 0, 1)
EDGE_SAVES = {
    "save_at": ints(3, 0, 1, 1, 1, 0, 0),
    "save_slots": ints(6, 7, -1, 12, 8, 9, 10),
}


@backends("xla", "interpret", *ON_GPU, gpu_only=ON_GPU)
def test_both_ends_are_saved_and_padding_saves_nothing(backend):
    model, tolerance = model_for(backend)
    tokens, before = model.tokens(9), model.pool(12)
    before[[1, 5, 6, 7, 9, 10]] = np.nan
    reference = Oracle(before)
    reference.prefill(tokens, *EDGE_ROWS, **EDGE_SAVES)
    _, pool = jaxgdn.prefill(*tokens, before, *EDGE_ROWS, **EDGE_SAVES, backend=backend)
    assert_slots_close(pool, reference.pool, tolerance)
    assert_same_bits(np.asarray(pool)[[8, 9, 11]], before[[8, 4, 11]])


def test_a_call_without_tokens_saves():
    model = Model(K=8, V=8)
    before, saves = model.pool(4), {"save_at": [0, 0], "save_slots": [2, 3]}
    _, pool = jaxgdn.prefill(*model.tokens(0), before, [0, 1], [0, 0, 0], [0, 1], **saves)
    assert_same_bits(pool[2], before[0])
    assert not pool[3].any()


@backends("xla", *ON_GPU, gpu_only=ON_GPU)
@pytest.mark.parametrize("state", ["float32", "bfloat16"])
def test_saving_changes_no_other_result_and_keeps_the_pools_precision(backend, state):
    model, _ = model_for(backend, dtype="bfloat16", state=state)
    tokens, before, packed = model.tokens(140), model.pool(4), (ints(0, 1), offsets(130, 10))
    run = functools.partial(jaxgdn.prefill, *tokens, before, *packed, backend=backend)
    saves = {"save_at": ints(128, 0), "save_slots": ints(2, 3)}
    (out, pool, chunks), plain = run(**saves, chunk_states=True), run(chunk_states=True)
    assert_same_bits((out, pool[:2], chunks), (plain[0], plain[1][:2], plain[2]))
    assert_same_bits(pool[3], before[1])
    assert_close(pool[2], chunks[2], ROUNDING["bfloat16"])
    assert state == "bfloat16" or (pool[2] != chunks[2]).mean() > 0.9


@compiled_backends
@kinds
def test_a_save_slot_of_a_cache_ends_with_an_empty_ring(backend, kda):
    model, tolerance = model_for(backend, kda=kda)
    cache, slots = cache_for(model, 5, 4), np.arange(5, dtype=np.int32)
    _, cache = jaxgdn.replay_decode(*model.tokens(5), cache, slots, backend=backend)
    drafts = *model.tokens(5), cache, slots, offsets(*[1] * 5)
    _, before = jaxgdn.verify(*drafts, max_draft=2, backend=backend)
    reference, tokens = Oracle(true_pool(before)), model.tokens(8)
    rows = ints(0, -1, 1), offsets(4, 2, 2), None
    saves = {"save_at": ints(3, 1, 1), "save_slots": ints(2, 3, -1)}

    _, cache = jaxgdn.prefill(*tokens, before, *rows, **saves, backend=backend)
    reference.prefill(tokens, *rows, **saves)
    assert_same_bits(*(jax.tree.map(lambda x: x[3:], held) for held in (cache, before)))
    assert not cache.cursors[2, :, :2].any()
    assert_slots_close(true_pool(cache), reference.pool, tolerance)


@every_backend
@pytest.mark.parametrize(("width", "dtype"), [(4, "bfloat16"), (2, "float32")])
def test_a_resumed_conv_continues_as_if_uncut(backend, width, dtype):
    cuts, length = (ints(0, 1, 2, 65, 70), 70) if backend == "interpret" else (CUTS, LENGTH)
    rows = np.arange(len(cuts), dtype=np.int32)
    x, weight, _, bias = conv_inputs(len(rows) * length, width=width, dtype=dtype)
    before, fresh = Model().normal(2 * len(rows), len(weight), width - 1, dtype=dtype), rows == 1
    run = functools.partial(jaxgdn.conv_prefill, bias=bias, backend=backend)
    packed = rows, offsets(*[length] * len(rows)), fresh
    _, state = run(x, weight, before, *packed, save_at=cuts, save_slots=len(rows) + rows)

    want = []
    for row, cut in enumerate(cuts):
        history, own = f64(before[row]) * ~fresh[row], x[row * length :][:length]
        want.append(oracle.conv(history, own, weight, bias)[0])
        window = oracle.conv(history, own[:cut], weight)[1]
        np.testing.assert_array_equal(f64(state[len(rows) + row]), window)
    rest, cu = after_the_cuts(cuts, length)
    out, state = run(x[rest], weight, state, len(rows) + rows, cu)
    assert_close(out, np.concatenate(want)[rest], ROUNDING[dtype])
    assert_same_bits(state[len(rows) :], state[: len(rows)])


@every_backend
def test_the_conv_saves_at_both_ends_and_padding_saves_nothing(backend):
    x, weight, _, _ = conv_inputs(9)
    before = Model().normal(12, len(weight), 3)
    before[[1, 5, 6, 7, 9, 10]] = np.nan
    _, state = jaxgdn.conv_prefill(x, weight, before, *EDGE_ROWS, **EDGE_SAVES, backend=backend)
    assert_same_bits(np.asarray(state)[[8, 9, 11]], before[[8, 4, 11]])
    assert_same_bits(state[6], x[:3].T)
    assert not state[7].any() and not state[10].any()


def on_refs(name):
    """A call of three rows of two tokens that takes the saves, and the state that it updates."""
    model, rows = Model(K=8, V=8), (ints(0, 1, -1), offsets(2, 2, 2))
    if name == "prefill":
        cache = cache_for(model, 4, 2, fill=-1.0)
        cache = dataclasses.replace(cache, cursors=jnp.ones_like(cache.cursors))
        state = jax.tree.map(jax.new_ref, cache)
        return functools.partial(jaxgdn.prefill, *model.tokens(6), state, *rows), state
    x, weight, state, _ = conv_inputs(6)
    state = jax.new_ref(jnp.asarray(state))
    return functools.partial(jaxgdn.conv_prefill, x, weight, state, *rows), state


@pytest.mark.parametrize("name", ["prefill", "conv_prefill"])
@pytest.mark.parametrize(
    ("save_at", "save_slots", "error", "phrase"),
    [
        ([1, 1, 1], None, ValueError, "given together, and `save_slots` is None"),
        (None, [2, 3, 3], ValueError, "given together, and `save_at` is None"),
        ([1], [2, 3, 3], ValueError, "`save_at` must have shape"),
        ([1, 1, 1], [2], ValueError, "`save_slots` must have shape"),
        ([1.0, 1.0, 1.0], [2, 3, 3], TypeError, "`save_at` must be integers"),
        ([1, 3, 1], [2, 3, 3], ValueError, r"outside its sequence: in row 1, .* \[3, 2\]"),
        ([-1, 1, 1], [2, 3, 3], ValueError, "outside its sequence: in row 0"),
        ([1, 1, 1], [0, 3, 3], ValueError, "holds 0 in row 0, which is also a live slot"),
        ([1, 1, 1], [2, 0, 3], ValueError, "holds 0 in row 1, which is also a live slot"),
        ([1, 1, 1], [2, 2, 3], ValueError, "`save_slots` holds a duplicate live slot: 2"),
    ],
)
def test_bad_saves_are_refused_with_nothing_written(name, save_at, save_slots, error, phrase):
    call, state = on_refs(name)
    before = jax.tree.map(lambda x: np.array(x[...]), state)
    with pytest.raises(error, match=phrase):
        call(save_at=save_at, save_slots=save_slots)
    assert_same_bits(jax.tree.map(lambda x: x[...], state), before)


def test_the_checks_pass_over_rows_that_save_nothing():
    call, cache = on_refs("prefill")
    call(save_at=[2, 9, 9], save_slots=[2, -1, 2])
    assert_close(cache.pool[2], cache.pool[0])
    assert not cache.cursors[2, :, :2].any() and cache.cursors[3].all()


def test_debug_mode_checks_saves_under_jit():
    model = Model(K=8, V=8)
    args = *model.tokens(2), cache_for(model, 2, 2), ints(0), offsets(2)
    with jaxgdn.debug(), pytest.raises(Exception, match="which is also a live slot"):
        jax.block_until_ready(jax.jit(jaxgdn.prefill)(*args, save_at=ints(1), save_slots=ints(0)))


@compiled_backends
def test_saving_copies_no_pool(backend):
    model, _ = model_for(backend)
    x, weight, _, _ = conv_inputs(4, model.width)

    def run(state, slots, save_at, save_slots, *tokens):
        rest = {"save_at": save_at, "save_slots": save_slots, "backend": backend}
        qkv, conv = jaxgdn.conv_prefill(x, weight, state[0], slots, offsets(4), **rest)
        out, cache = jaxgdn.prefill(*tokens, state[1], slots, offsets(4), **rest)
        return (conv, cache), qkv, out

    state = jnp.zeros((8192, model.width, 3)), cache_for(model, 8192, 2)
    assert_updated_in_place(run, state, ints(0), ints(1), ints(2), *model.tokens(4))


def test_saves_under_vmap_and_on_meshes():
    model = Model(H=2, HV=2, K=8, V=8)
    tokens, cache = model.tokens(5), cache_for(model, 3, 2, fill=-1.0)
    cache = dataclasses.replace(cache, cursors=jnp.ones_like(cache.cursors))

    @jax.jit
    def save(cache, at):
        rest = {"save_at": at, "save_slots": ints(2), "backend": "xla"}
        return jaxgdn.prefill(*tokens, cache, ints(0), offsets(5), **rest)[1]

    want = save(cache, ints(3))
    assert not want.cursors[2, :, :2].any()  # It has neither records nor drafts.
    mapped = jax.vmap(save, (None, 0))(cache, ints([0], [3]))
    jax.tree.map(lambda x, y: assert_close(x[1], y), mapped, want)

    explicit, devices = (jax.sharding.AxisType.Explicit,), jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("tp",), explicit, devices=devices)):
        sharded = save(jax.device_put(cache, P(None, "tp")), ints(3))
    assert all(x.sharding.spec[1] == "tp" for x in jax.tree.leaves(sharded))
    jax.tree.map(assert_close, sharded, want)
