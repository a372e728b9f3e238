"""The 8-bit checkpoint, from torch."""

import dataclasses

import mock_driver
import numpy as np
import oracle
import pytest
from helpers import assert_close, assert_same_bits, compiled_backends, ints, offsets, qwen
from oracle import Oracle

torch = pytest.importorskip("torch")

from torch_helpers import capture, tensors  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402
from jaxgdn.torch._runtime import routes  # noqa: E402
from jaxgdn.torch._runtime.compile import compiled  # noqa: E402

EIGHT_BITS = 1.5e-2


def create(model, pool, **options):
    options |= {"ring_length": 4, "kda": model.kda, "checkpoint_dtype": torch.int8}
    return gdn.ReplayCache.create(pool, num_key_heads=model.H, **options)


@compiled_backends
@pytest.mark.parametrize("kda", [False, True])
def test_one_cache_through_every_operation(kda, backend):
    model, on, use = qwen(kda=kda), lambda *x: tensors(backend, *x), {"backend": backend}
    [pool], slots = on(model.pool(10)), ints(9, -1, 0)
    cache, reference = create(model, pool), Oracle(pool)

    tokens, rows = model.tokens(80), (slots, offsets(70, 1, 9), np.array([False, False, True]))
    saves = {"save_at": ints(66, 0, 2), "save_slots": ints(3, 4, -1)}
    on_device = dict(zip(saves, on(*saves.values()), strict=True))
    out, _ = gdn.prefill(*on(*tokens), cache, *on(*rows), **on_device, **use)
    assert_close(out, reference.prefill(tokens, *rows, **saves), EIGHT_BITS)
    for _ in range(5):
        tokens = model.tokens(3)
        out, _ = gdn.replay_decode(*on(*tokens), cache, *on(slots), **use)
        assert_close(out, reference.decode(tokens, slots), EIGHT_BITS)
    tokens, rows = model.tokens(7), (slots, offsets(4, 1, 2))
    out, _ = gdn.verify(*on(*tokens), cache, *on(*rows), max_draft=4, **use)
    assert_close(out, reference.verify(tokens, *rows), EIGHT_BITS)
    gdn.commit(cache, *on(slots, ints(3, 1, 1)), **use)
    reference.commit(slots, ints(3, 1, 1))

    (qkv, a, b, *gates), z, gain = model.tokens(1), model.normal(1, 2, 128), model.normal(128)
    taps, window = model.normal(model.width, 4), model.normal(10, model.width, 3)
    inputs = on(qkv, z, a, b, taps, *gates, gain, window)
    out, _, _ = gdn.fused_decode(*inputs, cache, *on(ints(9)), **use)
    want = reference.decode((oracle.conv(window[9], qkv, taps)[0], a, b, *gates), [9])
    assert_close(out, oracle.gated_norm(want, z[:, None], gain), EIGHT_BITS)

    gdn.flush(cache, *on(ints(9)), **use)
    copies = gdn.read_states(gdn.copy_slots(cache, *on(ints(0), ints(5))), *on(ints(0, 5)), **use)
    assert copies[0].equal(copies[1])
    gdn.reset(cache, *on(ints(0)))
    reference.pool[5], reference.pool[0] = reference.pool[0], 0
    states = gdn.read_states(cache, *on(np.arange(10)), **use)
    for got, want in zip(states, reference.pool, strict=True):
        assert_close(got, want, EIGHT_BITS)


@pytest.mark.gpu
def test_a_graph_serves_other_slots():
    model, on = qwen(), lambda *x: tensors("mosaic", *x)
    [pool], prompt, step = on(model.pool(4)), model.tokens(5), model.tokens(2)
    cache, reference = create(model, pool), Oracle(pool)
    slots, cu, *inputs = on(ints(-1, -1), offsets(3, 2), *prompt, *step)

    def serve():
        gdn.prefill(*inputs[:5], cache, slots, cu, backend="mosaic")
        return gdn.replay_decode(*inputs[5:], cache, slots, backend="mosaic")[0]

    sizes = {"num_key_heads": 1, "max_batch": 2, "max_tokens": 8}
    gdn.warm_up(cache, *inputs[3:5], **sizes, backend="mosaic", progress=False)
    forms = compiled.cache_info().misses
    graph, out = capture(serve)
    assert compiled.cache_info().misses == forms
    slots.copy_(*on(ints(3, 1)))
    graph.replay()
    reference.prefill(prompt, [3, 1], offsets(3, 2))
    assert_close(out, reference.decode(step, [3, 1]), EIGHT_BITS)


def test_no_prefill_is_compiled_for_the_8_bit_pool_itself(monkeypatch):
    model, routed, route = qwen(), {}, routes.route
    pool, slots, cu, *tokens = tensors("xla", model.pool(7), ints(0), offsets(3), *model.tokens(3))
    cache = create(model, pool)

    def noting(plan, pads):
        routed.setdefault(plan.program.operation.name, []).append(plan.args[5:6])
        return route(plan, pads)

    monkeypatch.setattr(routes, "route", noting)
    gdn.prefill(*tokens, cache, slots, cu, scale=0.37, backend="xla")
    assert [held.dtype_name for [held] in routed["prefill"]] == ["float32"]


def test_bad_input_writes_nothing():
    model = qwen()
    pool, slots, cu, *tokens = tensors("xla", model.pool(2), ints(0), offsets(1), *model.tokens(1))
    cache = create(model, pool)
    before = [x.clone() for x in vars(cache).values()]
    with pytest.raises(TypeError, match=r"`pool` is int8.*not states"):
        gdn.decode(*tokens, cache.pool, slots)
    with pytest.raises(ValueError, match="`b` must have shape"):
        gdn.prefill(*tokens[:2], tokens[2][:, :1], *tokens[3:], cache, slots, cu)
    with pytest.raises(ValueError, match="SGLang's names do not take an 8-bit cache"):
        gdn.warm_up(cache, *tokens[3:], num_key_heads=1, sglang=True)
    assert_same_bits([*vars(cache).values()], before)


def compiles_after_warm_up(driver):
    import mock_gpu

    on_mock, x = mock_gpu.api(), mock_gpu.tensors(1, 1)
    options = {"num_key_heads": mock_gpu.H, "ring_length": 8, "checkpoint_dtype": "int8"}
    made = on_mock.ReplayCache.create(x["pool"], **options)
    held = {k: mock_gpu.empty(*y.shape, dtype=str(y.dtype)[6:]) for k, y in vars(made).items()}
    sizes = {"num_key_heads": mock_gpu.H, "max_batch": 6, "max_tokens": 64, "progress": False}
    cache = dataclasses.replace(made, **held)
    on_mock.warm_up(cache, x["A_log"], x["dt_bias"], **sizes)
    loaded = driver.modules_loaded
    driver.take()
    for rows in (1, 3, 6):
        x = mock_gpu.tensors(rows, rows)
        tokens = [x[name] for name in ("qkv", "a", "b", "A_log", "dt_bias")]
        on_mock.replay_decode(*tokens, cache, x["slots"])
    return driver.modules_loaded - loaded, driver.take()


@pytest.mark.skipif(bool(mock_driver.missing()), reason=str(mock_driver.missing()))
def test_after_warm_up_nothing_compiles_and_a_step_stays_small():
    with mock_driver.Worker() as worker:
        loaded, launches = worker.run(compiles_after_warm_up)
    assert not loaded and len(launches) == 3
    # With up to 96 registers an SM holds five blocks. The count varies with the assembler.
    assert all(x.registers <= 104 and x.shared_bytes <= 44 * 1024 + 64 for x in launches)
