"""Prefill as SGLang's two releases and FLA call it."""

import numpy as np
import pytest
from helpers import TOLERANCE, Model, assert_close, assert_same_bits, backends, ints, offsets, qwen
from oracle import Oracle, f64, sigmoid

import jaxgdn

torch = pytest.importorskip("torch")
from torch_helpers import capture, tensors, within  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

GPU = "mosaic", "mosaic-fused", "mosaic-split"
compiled = backends("xla", "mosaic")


def model_for(backend, **changes):
    if backend in GPU:
        return qwen(H=2, HV=4, log_rate=-4, **changes)
    return Model(HV=1 + (backend == "xla"), dtype="bfloat16", log_rate=-4, **changes)


def arguments(model, tokens, backend, raw_gate=False, raw_beta=False):
    """q, k, v, g and beta with a batch axis. The first three are slices of one row."""
    _, a, b, A_log, dt_bias = tokens
    g = -np.exp(A_log).reshape(-1, *[1] * model.kda) * np.logaddexp(0, f64(a) + dt_bias)
    gates = a if raw_gate else np.float32(g), b if raw_beta else np.float32(sigmoid(f64(b)))
    qkv, g, beta = (x[None] for x in tensors(backend, tokens[0], *gates))
    q, k, v = qkv.split([model.H * model.K] * 2 + [model.HV * model.V], dim=2)
    return *(x.unflatten(2, (-1, model.K)) for x in (q, k, v)), g, beta


def state_after(tokens, state, first, count, **options):
    reference = Oracle(state[None], **options)
    reference.prefill(tokens, [0], [first, first + count])
    return reference.pool[0]


def run(call, backend):
    if backend not in GPU:
        return call()
    graph, results = capture(call)
    graph.replay()
    return results


@backends("xla", "interpret", "mosaic")
@pytest.mark.parametrize(("HV", "beta", "threshold"), [(6, 1.0, 20.0), (130, 2.0, 1.0)])
def test_gdn_gating(HV, beta, threshold, backend):
    model = Model(HV=HV)
    both = model.normal(19 if HV < 128 else 2, 2 * HV, dtype="bfloat16")
    both[0, :2] = -30, 30
    both, A_log, dt_bias = tensors(backend, both, model.A_log, model.dt_bias)
    a, b = both.chunk(2, dim=1)
    g, strength = gdn.fused_gdn_gating(A_log, a, b, dt_bias, beta, threshold, backend=backend)
    x = f64(a) + model.dt_bias
    softplus = np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)
    assert g.dtype == strength.dtype == torch.float32
    np.testing.assert_allclose(f64(g), [-np.exp(model.A_log) * softplus], rtol=2e-5)
    np.testing.assert_allclose(f64(strength), [sigmoid(f64(b))], rtol=2e-5)


@backends("xla", *GPU)
@pytest.mark.parametrize("chunk_states", [False, True])
def test_tracking_in_a_padded_batch(chunk_states, backend):
    """The rows track a middle chunk, none, the first, one past the last, and padding."""
    model = model_for(backend, state="bfloat16")
    tokens, cu, slots = model.tokens(420), offsets(200, 70, 5, 128, 0), ints(2, 1, 0, 4, -1)
    start, *rest = tensors(backend, model.pool(5), slots, cu, ints(2, -1, 0, 2, 0))
    (pool, _), reference = within(start, gap=256), Oracle(start)
    tracked, buffer = within(torch.full_like(start, 7, dtype=torch.float32), gap=64)
    inputs = arguments(model, tokens, backend)
    tables = torch.zeros(12, 2).int(), torch.tensor([0, 4, 6, 7, 9, 9])
    more = *rest[:2], False, True, True, *tables, None, None, tracked, rest[2]
    options = {"chunk_states": chunk_states, "backend": backend}
    out, _, h = run(
        lambda: gdn.chunk_gated_delta_rule(*inputs, None, pool.copy_(start), *more, **options),
        backend,
    )
    assert_close(out[0], reference.prefill(tokens, slots, cu), TOLERANCE)
    assert_close(pool, reference.pool, TOLERANCE)
    assert_close(tracked[0], state_after(tokens, start[2], 0, 128), TOLERANCE)
    assert_close(tracked[2], start[0], 0)
    assert (tracked[0] != tracked[0].bfloat16()).float().mean() > 0.9
    assert (buffer != 7).sum() == 2 * tracked[0].numel()
    if chunk_states:
        assert_same_bits(h[0, [2, 6]], tracked[[0, 2]].bfloat16())


@backends("xla", "interpret", *GPU)
def test_items_that_share_a_slot_leave_the_pool_alone(backend):
    model, cu = model_for(backend), offsets(66, 3)
    tokens, places = model.tokens(70), model.rng.permutation(80)[:70]
    places[:2] = -1, 80
    start, slots, *rest = tensors(backend, model.pool(2), ints(1, 1), cu, places, ints(1, -1))
    inputs, pool, tracked = arguments(model, tokens, backend), start.clone(), start.clone()
    given = inputs[2].new_full((1, 80, model.HV, model.V), 7)
    options = {"inplace_update": False, "out": given, "output_indices": rest[1], "backend": backend}
    options |= {"track_state": tracked, "track_chunk_idx": rest[2], "chunk_states": False}

    def call():
        return gdn.chunk_gated_delta_rule(
            *inputs, None, pool, slots, rest[0], False, True, **options
        )

    with gdn.debug(backend == "xla"):
        assert run(call, backend)[0] is given
    each = sum(Oracle(start).prefill(tokens, [1], cu[n : n + 2]) for n in range(2))
    assert_close(given[0, places[2:69]], each[2:69], TOLERANCE)
    assert (given[0, np.setdiff1d(range(80), places[2:69])] == 7).all()
    assert_close(tracked[0], state_after(tokens, start[1], 0, 64), TOLERANCE)
    assert_same_bits((pool, tracked[1]), (start, start[1]))


def check_kda(backend, raw_gate, raw_beta, lower_bound):
    model, cu, slots = model_for(backend, kda=True), offsets(70, 9), ints(2, 0)
    tokens = model.tokens(80)
    start, *rest = tensors(backend, model.pool(3), slots, cu, ints(1, -1), *tokens[3:])
    inputs = arguments(model, tokens, backend, raw_gate, raw_beta)
    pool, tracked = start.clone(), start[:2].clone()
    gate = (rest[3].view(1, 1, -1, 1), rest[4].flatten()) if raw_gate else (None, None)
    more = rest[0], True, rest[1], *gate, lower_bound, True, tracked, rest[2], raw_beta
    out, h = run(
        lambda: gdn.chunk_kda(*inputs, None, pool.copy_(start), *more, backend=backend), backend
    )
    rule = {"lower_bound": lower_bound if raw_gate else None}
    reference = Oracle(start, **rule)
    assert_close(out[0], reference.prefill(tokens, slots, cu), TOLERANCE)
    assert_close(pool, reference.pool, TOLERANCE)
    assert_close(tracked[0], state_after(tokens, start[2], 0, 64, **rule), TOLERANCE)
    assert_same_bits(h[0, :3], torch.stack([start[2], tracked[0], start[0]]).bfloat16())


@compiled
@pytest.mark.parametrize(
    ("raw_gate", "raw_beta", "lower_bound"),
    [(True, False, None), (True, True, -5.0), (False, True, -5.0)],
)
def test_kda_with_raw_and_ready_gates(raw_gate, raw_beta, lower_bound, backend):
    check_kda(backend, raw_gate, raw_beta, lower_bound)


@backends("interpret", "mosaic-fused", "mosaic-split")
def test_kda_in_the_other_forms(backend):
    check_kda(backend, True, False, -5.0)


@compiled
def test_kda_honours_or_refuses_every_keyword(backend):
    model = model_for(backend, kda=True)
    tokens, before = model.tokens(5), model.pool(2)
    pool, slots, cu, rows = tensors(backend, before, ints(0), ints(0, 5), ints(4, 3, 2, 1, 0))
    args = *arguments(model, tokens, backend), None, pool, slots, True, cu
    reference, out = Oracle(before), torch.zeros_like(args[2])
    want = reference.prefill(tokens, [0], [0, 5], None, [1], [1])
    placed = {"out": out, "output_indices": rows, "backend": backend}
    assert gdn.chunk_kda(*args, inplace_update=False, **placed) is out
    assert_close(out[0], want[::-1], TOLERANCE)
    assert_same_bits(pool, before)
    with pytest.raises(TypeError, match="in_place"):
        gdn.chunk_kda(*args, in_place=False)
    gdn.chunk_kda(*args, save_at=slots + 1, save_slots=slots + 1, backend=backend)
    assert_close(pool, reference.pool, TOLERANCE)


@compiled
def test_kda_of_a_batch_with_no_pool_and_no_bias(backend):
    model = model_for(backend, kda=True)
    model.dt_bias[:] = 0
    tokens = model.tokens(20)
    inputs = [x[0].unflatten(0, (2, 10)) for x in arguments(model, tokens, backend, True)]
    [A_log] = tensors(backend, model.A_log)
    out = gdn.chunk_kda(*inputs, use_qk_l2norm_in_kernel=True, A_log=A_log, backend=backend)
    want = Oracle(0 * model.pool(2)).prefill(tokens, [0, 1], [0, 10, 20])
    assert_close(out.flatten(0, 1), want, TOLERANCE)


@pytest.mark.parametrize(
    ("change", "error", "phrase"),
    [
        ({"track_chunk_idx": None}, ValueError, "`track_state` and `track_chunk_idx` must"),
        ({"track_state": torch.zeros(1, 2, 64, 64).half()}, TypeError, "`track_state` must be"),
        ({"track_state": torch.zeros(2, 2, 64, 64)}, ValueError, "`track_state` must have shape"),
        ({"track_state": torch.zeros(1, 2, 64, 64).mT}, ValueError, "`track_state` must be cont"),
        ({"track_state": torch.zeros(8193)[1:].view(1, 2, 64, 64)}, ValueError, "16 bytes"),
        ({"output_indices": None}, ValueError, "`out` and `output_indices` must"),
        ({"out": torch.zeros(1, 3, 2, 64)}, ValueError, "`out` must be"),
        ({"output_indices": torch.arange(2)}, ValueError, "`output_indices` must have"),
    ],
)
def test_bad_tracking_or_placement_writes_nothing(change, error, phrase):
    model = model_for("xla")
    inputs = arguments(model, model.tokens(3), "xla")
    pool, tracked, slots, cu = tensors("xla", *[0 * model.pool(1)] * 2, ints(0), ints(0, 3))
    out = torch.zeros_like(inputs[2])
    options = {"track_state": tracked, "track_chunk_idx": slots, "out": out}
    options |= {"output_indices": torch.arange(3)} | change
    with pytest.raises(error, match=phrase):
        gdn.chunk_gated_delta_rule(*inputs, None, pool, slots, cu, **options)
    assert not pool.any() and not out.any()


@compiled
def test_the_adapters_compile_and_take_meta_tensors(backend):
    model, kda = model_for(backend), model_for(backend, kda=True)
    tokens, raw = model.tokens(70), kda.tokens(70)
    arrays = *tokens[1:], *raw[3:], model.pool(2), model.pool(1), ints(1), ints(0, 70)
    qkv, wide = arguments(model, tokens, backend)[:3], arguments(kda, raw, backend, True, True)

    def layers(qkv, wide, a, b, A_log, dt_bias, rate, bias, pool, tracked, slots, cu):
        shared = {"cu_seqlens": cu, "use_qk_l2norm_in_kernel": True, "backend": backend}
        held = shared | {"initial_state": pool, "initial_state_indices": slots}
        held |= {"track_state": tracked, "track_chunk_idx": slots}
        gates = gdn.fused_gdn_gating(A_log, a, b, dt_bias, backend=backend)
        out, places = wide[2].clone(), torch.arange(69, -1, -1, device=a.device)
        h = gdn.chunk_gated_delta_rule(*qkv, *gates, out=out, output_indices=places, **held)[2]
        last = gdn.chunk_kda(*wide, A_log=rate, dt_bias=bias, beta_is_raw=True, **held)
        raw = {"use_gate_in_kernel": True, "A_log": A_log, "use_beta_sigmoid_in_kernel": True}
        flas = gdn.fla_chunk_gated_delta_rule(*qkv, a[None], b[None], **raw, **shared)[0]
        return out, h, last, flas

    eager, traced = tensors(backend, *arrays), tensors(backend, *arrays)
    want, compiler = layers(qkv, wide, *eager), "aot_eager" if backend == "xla" else "inductor"
    got = torch.compile(layers, fullgraph=True, backend=compiler)(qkv, wide, *traced)
    assert_same_bits((got, traced), (want, eager))
    assert not np.array_equal(f64(eager[-3]), arrays[-3])
    if backend == "xla":
        qkv, wide, rest = ([x.to("meta") for x in xs] for xs in (qkv, wide, eager))
        assert [x.shape for x in layers(qkv, wide, *rest)] == [x.shape for x in want]


@compiled
@pytest.mark.parametrize("api", [jaxgdn, gdn], ids=["jax", "torch"])
def test_flas_newer_keywords(api, backend):
    model = model_for(backend)
    tokens, pool = model.tokens(140), model.pool(2)
    inputs = [x[0].unflatten(0, (2, 70)) for x in arguments(model, tokens, backend, True, True)]
    rest = [pool.swapaxes(2, 3), *tokens[3:]]
    if api is gdn:
        rest = tensors(backend, *rest)
    else:
        inputs = [f64(x).astype(tokens[0].dtype) for x in inputs]
    flags = "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval", "use_graph"
    options = dict.fromkeys([*flags, "return_intermediate_states", "disable_recompute"], True)
    options |= {"A_log": rest[1], "dt_bias": rest[2], "chunk_size": 64, "backend": backend}
    call, reference = api.fla_chunk_gated_delta_rule, Oracle(pool, beta_scale=2.0)
    out, final, h = call(*inputs, None, rest[0], True, True, **options)
    want = reference.prefill(tokens, [0, 1], [0, 70, 140])
    assert_close(f64(out).reshape(want.shape), want, TOLERANCE)
    assert_close(final.mT, reference.pool, TOLERANCE)
    assert h.shape[:2] == (2, 2)
    assert_close(h[1, 1].mT, state_after(tokens, pool[1], 70, 64, beta_scale=2.0), TOLERANCE)
    turned = call(*inputs, None, rest[0].mT, True, True, transpose_state_layout=True, **options)
    assert_same_bits(turned, (out, final.mT, h.mT))


@pytest.mark.parametrize("api", [jaxgdn, gdn], ids=["jax", "torch"])
@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"chunk_size": 32}, NotImplementedError),
        ({"cp_context": object()}, NotImplementedError),
        ({"head_first": True}, NotImplementedError),
        ({"use_gate_in_kernel": True}, ValueError),
        ({"allow_neg_eigval": True}, ValueError),
        ({"max_num_seqs": 4, "use_graph": True}, ValueError),
        ({"use_gates": True}, TypeError),
    ],
)
def test_flas_other_keywords_are_refused_by_name(keywords, error, api):
    inputs = [np.zeros((1, 3, 1, *size), np.float32) for size in [(8,)] * 3 + [()] * 2]
    *inputs, cu = tensors("xla", *inputs, ints(0, 3)) if api is gdn else (*inputs, ints(0, 3))
    with pytest.raises(error, match=next(iter(keywords))):
        api.fla_chunk_gated_delta_rule(*inputs, cu_seqlens=cu, **keywords)
