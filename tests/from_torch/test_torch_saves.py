"""Saved prefixes and `beta_scale` from torch. On the GPU the saves run inside CUDA graphs."""

from unittest import mock

import jax
import mock_driver
import numpy as np
import oracle
import pytest
from helpers import (
    TOLERANCE,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    compiled_backends,
    conv_inputs,
    ints,
    offsets,
    qwen,
    separate,
)
from mock_gpu import api, empty
from oracle import Oracle, f64

torch = pytest.importorskip("torch")

from torch_helpers import capture, tensors, within  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

CUTS, LENGTH = ints(0, 1, 2, 63, 64, 65, 100, 150), 150
ROWS = np.arange(len(CUTS), dtype=np.int32)


def model_for(backend, **changes):
    return qwen(**changes) if backend != "xla" else qwen(K=16, V=8, **changes)


def run(function, backend, *state):
    """Has the effect of one call. On the GPU that is the replay of a graph."""
    if backend == "xla":
        return function()
    before = [x.clone() for x in state]
    graph, result = capture(function)
    for x, old in zip(state, before, strict=True):
        x.copy_(old)
    graph.replay()
    return result


def busy_cache(backend, model, slots):
    """A cache in a strided pool, whose slots each have a record and a draft."""
    [pool] = tensors(backend, model.pool(slots))
    pool, _ = within(pool, gap=64)
    cache = gdn.ReplayCache.create(pool, num_key_heads=1, ring_length=4, kda=model.kda)
    tokens, reference = model.tokens(slots), Oracle(pool)
    *x, every, cu = tensors(backend, *tokens, np.arange(slots), np.arange(slots + 1))
    gdn.replay_decode(*x, cache, every, backend=backend.partition("-")[0])
    gdn.verify(*x, cache, every, cu, max_draft=2, backend=backend.partition("-")[0])
    reference.decode(tokens, range(slots))
    return cache, reference


@backends("xla", "mosaic", "mosaic-split", "mosaic-fused", gpu_only=["mosaic-fused"])
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_a_resumed_sequence_continues_as_if_uncut(backend, kda):
    model, count = model_for(backend, kda=kda), len(ROWS)
    (cache, reference), tokens = busy_cache(backend, model, 2 * count + 1), model.tokens(1200)
    # The last row is padding, so the slot that it names for its save keeps its ring.
    rows = ints(*ROWS, -1), offsets(*[LENGTH] * count, 0), None
    saves = {"save_at": ints(*CUTS, 0), "save_slots": count + np.arange(count + 1)}
    want, spare = reference.prefill(tokens, *rows, **saves), f64(cache.cursors[-1])
    *x, slots, cu, _ = tensors(backend, *tokens, *rows)
    options = dict(zip(saves, tensors(backend, *saves.values()), strict=True), backend=backend)

    state = vars(cache).values()
    out, _ = run(lambda: gdn.prefill(*x, cache, slots, cu, **options), backend, *state)
    assert_close(out, want, TOLERANCE)
    assert not cache.cursors[:-1, :, :2].any() and spare[:, :2].all()
    assert_same_bits(cache.cursors[-1], spare)

    rest = np.concatenate([row * LENGTH + np.arange(cut, LENGTH) for row, cut in enumerate(CUTS)])
    packed = tensors(backend, count + ROWS, offsets(*(LENGTH - CUTS)))
    out, _ = gdn.prefill(*(y[rest] for y in x[:3]), *x[3:], cache, *packed, backend=backend)
    assert_close(out, want[rest], TOLERANCE)
    for row in ROWS:
        assert_close(cache.pool[count + row], reference.pool[row], TOLERANCE)


@compiled_backends
def test_the_conv_saves_its_window(backend):
    inputs, weight, _, _ = conv_inputs(len(ROWS) * LENGTH, dtype="bfloat16")
    before = Model().normal(2 * len(ROWS), len(weight), 3, dtype="bfloat16")
    arrays = inputs, weight, before, offsets(*[LENGTH] * len(ROWS)), ROWS, ROWS != 1
    x, taps, state, cu, slots, continues = tensors(backend, *arrays)
    save_at, save_slots = tensors(backend, CUTS, len(ROWS) + ROWS)
    options = {"save_at": save_at, "save_slots": save_slots, "pad_slot_id": 15, "backend": backend}
    args = x.T, taps, None, state, cu, None, slots, continues
    run(lambda: gdn.causal_conv1d_fn(*args, **options), backend, state)
    for row, cut in enumerate(CUTS[:-1]):
        _, window = oracle.conv(f64(before[row]) * (row != 1), inputs[row * LENGTH :][:cut], weight)
        np.testing.assert_array_equal(f64(state[len(ROWS) + row]), window)
    assert_same_bits(state[15], before[15])


@compiled_backends
@pytest.mark.parametrize(("kda", "K", "V"), [(True, 128, 128), (False, 96, 192)])
def test_sglangs_prefill_saves_and_takes_any_heads(backend, kda, K, V):
    model = qwen(kda=kda, K=K, V=V)
    tokens, reference = model.tokens(70), Oracle(model.pool(2))
    x = tensors(backend, *(y[None] for y in separate(model, tokens)))
    pool, save_at, save_slots = tensors(backend, np.float32(reference.pool), ints(67), ints(1))
    options = {"save_at": save_at, "save_slots": save_slots, "use_qk_l2norm_in_kernel": True}
    out, _, _ = gdn.chunk_gated_delta_rule(*x, None, pool, **options, backend=backend)
    assert_close(out[0], reference.prefill(tokens, [0], [0, 70], None, [67], [1]), TOLERANCE)
    assert_close(pool, reference.pool, TOLERANCE)


@compiled_backends
def test_a_save_compiles(backend):
    model = model_for(backend)
    x = tensors(backend, *model.tokens(5), ints(0, -1), offsets(5, 0), ints(2, 0), ints(1, 2))
    eager, traced = (busy_cache(backend, model.fresh(), 3)[0] for _ in range(2))

    def prompt(cache):
        options = {"save_at": x[7], "save_slots": x[8], "beta_scale": 2.0, "backend": backend}
        return gdn.prefill(*x[:5], cache, *x[5:7], **options)[0]

    compiler = "aot_eager" if backend == "xla" else "inductor"
    assert_same_bits(torch.compile(prompt, fullgraph=True, backend=compiler)(traced), prompt(eager))
    assert_same_bits(vars(traced), vars(eager))
    assert not traced.cursors[1, :, :2].any() and traced.cursors[2, :, :2].all()


@compiled_backends
@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"save_slots": ints(1)}, "must be given together"),
        ({"save_at": ints(1), "save_slots": ints(1, 2)}, "`save_slots` must have shape"),
        ({"save_at": ints(6), "save_slots": ints(1)}, "is outside its sequence"),
        ({"save_at": ints(1), "save_slots": ints(0)}, "is also a live slot"),
        ({"beta_scale": 3}, "`beta_scale` must be above 0 and at most 2"),
    ],
)
def test_bad_input_writes_nothing(backend, options, phrase):
    model = model_for(backend)
    cache, _ = busy_cache(backend, model, 3)
    x, before = tensors(backend, *model.tokens(5), ints(0), offsets(5)), vars(cache)
    before = jax.tree.map(f64, before)
    options = {k: tensors(backend, v)[0] if np.ndim(v) else v for k, v in options.items()}
    with gdn.debug(), pytest.raises(ValueError, match=phrase):
        gdn.prefill(*x[:5], cache, *x[5:], **options, backend=backend)
    assert_same_bits(vars(cache), before)


@compiled_backends
def test_every_function_takes_beta_scale(backend):
    model, options = model_for(backend), {"beta_scale": 2, "backend": backend}
    pool, slots, cu = tensors(backend, model.pool(1), ints(0), offsets(1))
    cache = gdn.ReplayCache.create(pool, num_key_heads=1, ring_length=4)
    reference, tokens = Oracle(pool, beta_scale=2), model.tokens(1)
    x = tensors(backend, *tokens)
    gdn.decode(*x, pool, slots, **options)
    gdn.prefill(*x, cache, slots, cu, **options)
    gdn.replay_decode(*x, cache, slots, **options)
    gdn.verify(*x, cache, slots, cu, max_draft=1, **options)
    gdn.commit(cache, slots, slots + 1, backend=backend)
    for _ in range(4):
        reference.decode(tokens, [0])
    _, weight, conv, _ = conv_inputs(0, model.width)
    ends = model.normal(1, model.HV, model.V), weight, model.normal(model.V), conv[:1]
    z, taps, gain, window = tensors(backend, *ends)
    gdn.fused_decode(x[0], z, *x[1:3], taps, *x[3:], gain, window, cache, slots, **options)
    reference.decode((oracle.conv(conv[0], tokens[0], weight)[0], *tokens[1:]), [0])
    assert_close(gdn.flush(cache, slots, backend=backend).pool, reference.pool, TOLERANCE)


def forms_after_warm_up(driver, kda, K, V, sglang):
    """How many forms the prefills use, and how many were not warmed up. None is compiled."""
    from jaxgdn.torch._runtime import direct, rehearsal

    warmed, used = set(), set()
    nothing = mock.Mock(**{"lower.return_value.kernels": []})
    rehearsal.compiled = lambda form, device: warmed.add(form) or nothing

    def route(plan):
        used.add(direct.sketch(plan)[0])
        return lambda *_: plan.allocate(torch.empty)

    direct.route = route

    on_mock, HV = api(), 8
    gate, C = (HV, K) if kda else (HV,), HV * (2 * K + V)
    pool, A_log, dt_bias = (empty(*s, dtype="float32") for s in ((2, HV, V, K), (HV,), gate))
    conv = {"conv_weight": empty(C, 4), "conv_state": empty(2, C, 3)}
    rule = {"lower_bound": -5.0} if kda else {"beta_scale": 2.0}
    sizes = {"num_key_heads": HV, "max_batch": 40, "max_tokens": 9000}
    on_mock.warm_up(pool, A_log, dt_bias, **conv, **sizes, **rule, saves=True, sglang=sglang)
    for rows in (1, 2, 7, 17, 40):
        for count in (1, 70, 700, 2100, 4100, 9000):
            slots, cu = empty(rows, dtype="int32"), empty(rows + 1, dtype="int32")
            saves, x = {"save_at": slots, "save_slots": slots}, empty(count, C)
            held = conv["conv_weight"], None, conv["conv_state"], cu, None, slots
            on_mock.causal_conv1d_fn(x.T, *held, **saves)
            if sglang:
                qkv = (empty(1, count, HV, size) for size in (K, K, V))
                gates = (empty(1, count, *s, dtype="float32") for s in (gate, (HV,)))
                args = *qkv, *gates, None, pool, slots, cu, False, True
                on_mock.chunk_gated_delta_rule(*args, **saves, chunk_states=False)
            else:
                tokens = x, empty(count, *gate), empty(count, HV), A_log, dt_bias
                on_mock.prefill(*tokens, pool, slots, cu, **saves, **rule)
    return len(used), len(used - warmed)


def test_warm_up_covers_saves_kda_and_other_head_sizes():
    if reason := mock_driver.missing():
        pytest.skip(reason)
    with mock_driver.Worker() as worker:
        for model in (True, 128, 128, True), (True, 64, 256, False), (False, 96, 192, False):
            used, missed = worker.run(forms_after_warm_up, *model)
            splits = model[2] <= 128  # Wider values leave too few SMs for a sequence's pieces.
            assert used >= 1 + splits and not missed
