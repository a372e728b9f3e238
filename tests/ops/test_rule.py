"""What `gated_delta_rule` computes, on the reference. The kernels have test_backward_kernels.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_oracle import (
    assert_close_by_head,
    expected,
    random_cotangents,
    random_inputs,
    through,
)
from helpers import assert_close, assert_same_bits, backends, lower_for_cuda, needs_mosaic
from oracle import f64

import jaxgdn
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.recurrent.rule_operations import RULE
from pallas_kernels.backward.scans import Places
from pallas_kernels.spec import Kept, ReadyTokens, Rule, kept_rows

reference = functools.partial(jaxgdn.gated_delta_rule, backend="xla")
both_gates = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
#: Padding at each end and between runs of one id, starts at and around a chunk's, and no document.
IDS = np.array(
    [
        [0] * 5 + [3] * 59 + [1] * 1 + [2] * 30 + [0] * 3 + [2] * 32 + [0] * 10,
        [0] * 70 + [7] * 57 + [8] * 13,
        [0] * 140,
    ],
    np.int32,
)


def check(inputs, tolerance, backend="xla", **options):
    cotangents = random_cotangents(inputs)
    got = through(jaxgdn.gated_delta_rule, inputs, *cotangents, backend=backend, **options)
    assert_close_by_head(got, expected(inputs, *cotangents, **options), tolerance)
    return got


@pytest.mark.parametrize("options", [{}, {"lower_bound": -3.0, "beta_scale": 2.0, "l2norm": False}])
def test_the_oracle_agrees_with_its_own_differences(options):
    inputs = jax.tree.map(f64, random_inputs(1, 7, K=3, V=2, kda=bool(options), raw=True))
    cotangents, rng = random_cotangents(inputs), np.random.default_rng(2)
    loop = functools.partial(expected, segment_ids=[[0, 1, 1, 0, 2, 2, 0]], **options)

    def loss(x):
        found = loop(x, *cotangents)
        return (found["out"] * cotangents[0]).sum() + (found["final_state"] * cotangents[1]).sum()

    for name, x in inputs.items():
        step = 1e-6 * rng.standard_normal(x.shape)
        change = loss(inputs | {name: x + step}) - loss(inputs | {name: x - step})
        assert change == pytest.approx(2 * (loop(inputs, *cotangents)[name] * step).sum(), 1e-6)


@both_gates
@pytest.mark.parametrize("raw", [False, True], ids=["ready", "raw"])
def test_gradients_at_every_decay(kda, raw):
    decay = [1e-4, 1e-2, 0.3, 1, 5, 20]
    check(random_inputs(2, 150, H=3, HV=6, kda=kda, raw=raw, decay=decay), 1e-3)


def test_options_and_16_bits():
    inputs = random_inputs(1, 70, kda=True, raw=True, dtype="bfloat16")
    inputs["k"] /= 8
    del inputs["dt_bias"], inputs["initial_state"]
    got = check(inputs, 4e-3, scale=0.5, l2norm=False, lower_bound=-5.0, beta_scale=2.0)
    assert all(got[name].dtype == x.dtype for name, x in inputs.items())
    assert (got["out"].dtype, got["final_state"].dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(("kda", "T", "K"), [(False, 8192, 128), (True, 512, 16)])
def test_repeated_keys_that_are_written_twice_over(kda, T, K, optimised):
    inputs = random_inputs(1, T, H=3, HV=3, K=K, V=4, kda=kda, decay=[1e-4, 1e-4, 5])
    inputs["k"][:], inputs["g"][:], inputs["beta"][:] = inputs["k"][:, :1], inputs["g"][:, :1], 2
    inputs["k"][:, ::3, 1] = inputs["q"][0, 0, 0]
    check(inputs, 1e-2)


def test_gates_at_their_limits():
    inputs = random_inputs(1, 70)
    inputs["g"][:, ::9], inputs["g"][:, 1::9], inputs["beta"][:, ::4] = -np.inf, 0, 0
    check(inputs, 1e-3)
    saturated = random_inputs(1, 70, raw=True)
    saturated["beta"] += 18
    check(saturated, 1e-3)


@both_gates
def test_documents_and_padding(kda):
    inputs = random_inputs(*IDS.shape, kda=kda, raw=kda, decay=0.01)
    d_out, d_final = random_cotangents(inputs)
    want = expected(inputs, d_out, d_final, segment_ids=IDS)
    for x in (d_out, *(inputs[name] for name in ("q", "k", "v", "g", "beta"))):
        x[IDS == 0] = np.nan
    got = through(reference, inputs, d_out, d_final, segment_ids=IDS)
    assert_close_by_head(got, want, 1e-4)
    assert not any(got[name][IDS == 0].any() for name in ("out", "q", "k", "v", "g", "beta"))
    assert_same_bits(got["final_state"][2], inputs["initial_state"][2])
    assert_same_bits(got["initial_state"][2], d_final[2])


def test_a_document_has_no_effect_on_another():
    inputs, other = (random_inputs(*IDS.shape, seed=seed) for seed in (0, 1))
    for name in ("q", "k", "v", "g", "beta"):
        other[name][IDS == 2] = inputs[name][IDS == 2]
    cotangents = random_cotangents(inputs)
    got, want = (through(reference, x, *cotangents, segment_ids=IDS) for x in (inputs, other))
    for name in ("out", "q", "k", "v", "g", "beta"):
        np.testing.assert_array_equal(got[name][IDS == 2], want[name][IDS == 2])


def test_the_backward_operation_on_sequences():
    inputs = random_inputs(1, 150, raw=True, dtype="bfloat16")
    states = random_inputs(3, 1)["initial_state"]
    (d_out, _), cu = random_cotangents(inputs), np.array([0, 70, 70, 140], np.int32)
    q, k, v, g, b = (inputs[name][0] for name in ("q", "k", "v", "g", "beta"))
    operands = (
        ReadyTokens(q, k, v, g, None, b, inputs["A_log"], inputs["dt_bias"]),
        states,
        cu,
        None,
    )
    options = {"rule": Rule(), "backend": "xla"}
    out, final, *kept = JAX.run(RULE.forward, *operands, keeps=True, **options)
    results = JAX.run(RULE.backward, *operands, Kept(*kept), d_out[0], states, **options)
    *arrays, _, d_b, d_A_log, d_dt_bias, d_states, _, _ = RULE.gradients(
        jnp, [*operands[0], *operands[1:]], results
    )
    got = {n: x[None] for n, x in zip(["out", *"qkvg", "beta"], [out, *arrays, d_b], strict=True)}

    place = np.arange(150)
    ids = (place >= cu[:-1, None]) & (place < cu[1:, None])
    rows = {name: np.repeat(x, 3, 0) if x.ndim > 1 else x for name, x in inputs.items()}
    want = expected(rows | {"initial_state": states}, d_out.repeat(3, 0), states, segment_ids=ids)
    want |= {name: want[name].sum(0, keepdims=True) for name in got}
    got |= {"final_state": final, "initial_state": d_states, "A_log": d_A_log, "dt_bias": d_dt_bias}
    assert_close_by_head(got, want, 4e-3)


def test_deterministic_rows_have_the_same_bits_in_any_batch():
    inputs, options = random_inputs(3, 70), {"deterministic": True}
    given = inputs, *random_cotangents(inputs)
    together = through(reference, *given, segment_ids=IDS[:, :70], **options)
    assert_close_by_head(together, expected(*given, segment_ids=IDS[:, :70]), 1e-4)
    first = functools.partial(jax.tree.map, lambda x: x[:1])
    alone = through(reference, *first(given), segment_ids=IDS[:1, :70], **options)
    assert_same_bits(first(together), alone)


@backends("interpret", "mosaic", "mosaic-portable")
@both_gates
def test_one_token_is_decoded(kda, backend):
    """In float32, which only the decode kernel serves."""
    inputs, ids = random_inputs(3, 1, K=64, V=64, kda=kda, raw=kda), np.array([[1], [0], [2]])
    inputs["k"][1] = np.nan
    for given in (ids,) if backend == "interpret" else (ids, None):
        want = expected(inputs, inputs["v"], segment_ids=given)
        out, final = jaxgdn.gated_delta_rule(**inputs, segment_ids=given, backend=backend)
        rows = slice(None, None, 2 if given is None else 1)
        assert_close(out[rows], want["out"][rows])
        assert_close(final[rows], want["final_state"][rows])


@backends("mosaic")
def test_one_token_has_gradients(backend):
    check(random_inputs(3, 1, K=64, V=64, dtype="bfloat16"), 1e-2, backend)


def as_fla(q, k, v, g, beta, initial_state, **options):
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, final = jaxgdn.fla_chunk_gated_delta_rule(
        q, k, v, g, beta, None, initial_state.mT, **options
    )
    return out, final.mT


@backends("xla", "mosaic", "mosaic-split")
def test_flas_signature_has_gradients(backend):
    inputs = random_inputs(2, 70, K=64, V=64, dtype="bfloat16")
    cotangents = random_cotangents(inputs)

    def packed(initial_state, **arrays):
        arrays = {name: x.reshape(1, 140, *x.shape[2:]) for name, x in arrays.items()}
        options = {"cu_seqlens": np.array([0, 70, 140]), "backend": backend}
        out, final = as_fla(**arrays, initial_state=initial_state, **options)
        return out.reshape(inputs["v"].shape), final

    assert_close_by_head(through(packed, inputs, *cotangents), expected(inputs, *cotangents))


@needs_mosaic
@pytest.mark.parametrize(
    ("function", "T", "name", "kernel"),
    [
        (jaxgdn.gated_delta_rule, 1, "mosaic", "decode"),
        (as_fla, 256, "mosaic-split", "prefill_chain"),
    ],
)
def test_inference_keeps_its_own_kernels(function, T, name, kernel):
    inputs = random_inputs(1, T, K=64, V=64, dtype="bfloat16")
    text = lower_for_cuda(lambda x: function(**x, backend=name), inputs)
    assert f"jaxgdn_{kernel}" in text and "jaxgdn_documents" not in text


@pytest.mark.parametrize(("B", "T"), [(0, 5), (2, 0)])
def test_nothing_to_do(B, T):
    inputs = random_inputs(B, T, raw=True)
    d_out, d_final = random_cotangents(inputs)
    got = through(jaxgdn.gated_delta_rule, inputs, d_out, d_final)
    assert_same_bits((got["final_state"], got["initial_state"]), (inputs["initial_state"], d_final))
    assert got["out"].shape == d_out.shape and not got["A_log"].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((3, 1, 32), np.float32)}, ValueError, r"`q` must be \[B, T, H, K\]"),
        ({"v": np.ones((2, 3, 2, 16), np.float16)}, TypeError, "`v` must be float32"),
        ({"g": np.ones((2, 3, 2, 16), np.float32)}, ValueError, "`g` must have shape"),
        ({"beta": np.ones((2, 3, 2), np.int32)}, TypeError, "`beta` must be bfloat16"),
        ({"initial_state": np.ones((2, 2, 32, 16))}, ValueError, r"`initial_state`.*B, HV, V, K"),
        ({"segment_ids": np.ones((3, 2), np.int32)}, ValueError, r"`segment_ids`.*\[B, T\]"),
        ({"segment_ids": np.ones((2, 3), np.float32)}, TypeError, "`segment_ids` must be bool or"),
        ({"A_log": np.ones(3, np.float32)}, ValueError, "`A_log` must have shape"),
        ({"dt_bias": np.ones(2, np.float32)}, ValueError, "`dt_bias` needs `A_log`"),
        ({"lower_bound": -5.0}, ValueError, "`lower_bound` needs `A_log`"),
        ({"beta_scale": 2.0}, ValueError, "`beta_scale` needs `A_log`"),
        ({"backend": "triton"}, ValueError, "Unsupported `backend` 'triton'"),
    ],
)
def test_wrong_input(change, error, message):
    with pytest.raises(error, match=message):
        jaxgdn.gated_delta_rule(**random_inputs(2, 3) | change)


def test_a_rows_kept_states_lie_as_they_would_alone():
    def places(rows, row, token):
        laid_out = Places._make(x.value for x in Places.of(70 * rows, rows, None))
        return laid_out.before(row, token, np.array([True, False]))

    np.testing.assert_array_equal(places(3, 2, 140 + 64), 2 * kept_rows(70, 1) + places(1, 0, 64))


@backends("mosaic")
def test_rows_that_advanced_together_can_go_back_one_at_a_time(backend):
    """As under `vmap`, where each element's gradient of `A_log` needs a call of its own."""
    inputs = random_inputs(2, 70, HV=1, K=64, V=64, raw=True, decay=0.02, dtype="bfloat16")
    cotangents, weights = (
        random_cotangents(inputs),
        {x: inputs.pop(x) for x in ("A_log", "dt_bias")},
    )

    def one(rows, *cotangents):
        return through(jaxgdn.gated_delta_rule, rows | weights, *cotangents, backend=backend)

    apart = jax.tree.map(lambda x: x[:, None], (inputs, *cotangents))
    got = jax.tree.map(f64, jax.jit(jax.vmap(one))(*apart))
    got = {name: x.sum(0) if name in weights else x[:, 0] for name, x in got.items()}
    assert_close_by_head(got, expected(inputs | weights, *cotangents))


def layers(backend):
    """Gradients through a scan over two rematerialised layers, each of which maps over its rows."""
    inputs = random_inputs(2, 70, K=64, V=64, raw=True, dtype="bfloat16")
    policy = jax.checkpoint_policies.save_only_these_names("gated_delta_rule")
    rows = jax.tree.map(lambda x: x[:, None], [inputs[x] for x in ("q", "k", "v", "g", "beta")])

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(v, A_log):
        rule = functools.partial(jaxgdn.gated_delta_rule, A_log=A_log, backend=backend)
        return v + jax.vmap(rule)(*rows[:2], v, *rows[3:])[0], None

    def loss(v):
        weights = np.stack([inputs["A_log"], inputs["A_log"] - 2])
        return jnp.sin(jax.lax.scan(layer, v, weights)[0].astype(jnp.float32)).sum()

    return jax.grad(loss), rows[2]


@backends("mosaic")
def test_the_kernels_run_under_scan_checkpoint_and_vmap(backend):
    got, want = (jax.jit(function)(v) for function, v in map(layers, (backend, "xla")))
    assert_close(got, want, 1e-2)
