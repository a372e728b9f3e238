"""The kernels of `gated_delta_rule`'s two passes, against a float64 loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_oracle import (
    assert_close_by_head,
    errors_by_head,
    expected,
    random_cotangents,
    random_inputs,
    through,
)
from helpers import assert_same_bits, backends, needs_mosaic

import jaxgdn
from jaxgdn._core.backends import OTHER_GPUS
from pallas_kernels.backward import passes
from pallas_kernels.backward.repair import repair
from pallas_kernels.spec import ReadyTokens, Rule

on_a_gpu = backends("mosaic", "mosaic-portable")
both_gates = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
DECAYS = [1e-4, 1e-2, 0.3, 5]
BY_TOKEN = "out", "q", "k", "v", "g", "beta"


def inputs_of(B, T, K=128, V=128, dtype="bfloat16", **more):
    return random_inputs(B, T, K=K, V=V, dtype=dtype, **more)


def run(inputs, cotangents, backend, **options):
    return through(jaxgdn.gated_delta_rule, inputs, *cotangents, backend=backend, **options)


def check(inputs, backend, tolerance=1e-2, **options):
    cotangents = random_cotangents(inputs)
    got, want = (
        run(inputs, cotangents, backend, **options),
        expected(inputs, *cotangents, **options),
    )
    assert_close_by_head(got, want, tolerance)


def check_documents(inputs, ids, backend):
    """With NaN in all padding."""
    d_out, d_final = random_cotangents(inputs)
    want = expected(inputs, d_out, d_final, segment_ids=ids)
    for x in (d_out, *(inputs[name] for name in BY_TOKEN[1:])):
        x[ids == 0] = np.nan
    got = run(inputs, (d_out, d_final), backend, segment_ids=ids)
    assert_close_by_head(got, want)
    assert not any(got[name][ids == 0].any() for name in BY_TOKEN)


@backends("interpret")
def test_gdn_with_documents_and_heads_that_share_keys(backend, optimised):
    ids = np.array([[0] * 3 + [1] * 66 + [2] * 2 + [0], [0] * 72], np.int32)
    check_documents(inputs_of(2, 72, K=64, V=96, raw=True, decay=[1e-2, 5]), ids, backend)


@backends("interpret-portable")
def test_kda_with_raw_gates_and_without_the_l2norm(backend, optimised):
    inputs = inputs_of(1, 70, K=96, V=64, HV=1, kda=True, raw=True, dtype="float16")
    inputs["k"] /= 12
    check(inputs, backend, l2norm=False, scale=0.5, lower_bound=-5.0, beta_scale=2.0)


@backends("interpret")
@both_gates
def test_a_chunk_of_reflections(kda, backend, optimised):
    """The scans take their steps one token at a time."""
    inputs = inputs_of(1, 80, K=64, V=64, HV=1, kda=kda, decay=1e-4)
    inputs["k"][:], inputs["beta"][:] = inputs["k"][:, :1], 2
    check(inputs, backend)


@backends("interpret", "mosaic")
def test_a_state_and_a_gradient_that_only_fade(backend, optimised):
    """With nothing written, they soon leave the range that float16 has at their first scale."""
    inputs = inputs_of(1, 64, K=64, V=64, HV=1, decay=0.3)
    d_out, d_final = random_cotangents(inputs)
    inputs["v"][:], d_out[:] = 0, 0
    got, want = run(inputs, (d_out, d_final), backend), expected(inputs, d_out, d_final)
    assert_close_by_head(
        *({x: y[x] for x in ("final_state", "initial_state")} for y in (got, want))
    )


@on_a_gpu
@both_gates
@pytest.mark.parametrize("raw", [False, True], ids=["ready", "raw"])
def test_every_decay_in_long_and_short_documents(raw, kda, backend):
    """The first has a crew of blocks for each head."""
    lengths = [0, 3, 1500, 1, 64, 65, 7, 128, 15, 17, 200], [2000, *[0] * 10], [*[1] * 10, 1990]
    rows = [np.repeat([1, 0, 2, 3, 2, 4, 0, 4, 5, 6, 0], x) for x in lengths]
    ids = np.array([*rows, 0 * rows[0]], np.int32)
    inputs = inputs_of(*ids.shape, H=2, HV=4, kda=kda, raw=raw, decay=DECAYS)
    check_documents(inputs, ids, backend)


@backends("mosaic")
@both_gates
def test_repeated_keys_at_every_strength(kda, backend):
    """At a beta of 1 and a strong decay, the gate's gradient is zero for all but one token."""
    cases = [*itertools.product([0.5, 1.1, 1.5, 1.7, 2], [1e-4, 5]), (1, 1e-4)]
    beta, decay = map(list, zip(*cases, strict=True))
    inputs = inputs_of(1, 4096, V=64, H=len(cases), HV=len(cases), kda=kda, decay=decay)
    inputs["k"][:], inputs["beta"][:] = inputs["k"][:, :1], beta
    cotangents = random_cotangents(inputs)
    errors = errors_by_head(run(inputs, cotangents, backend), expected(inputs, *cotangents))
    wrong = [(name, *cases[i]) for name, x in errors.items() for i in np.flatnonzero(~(x <= 1e-2))]
    assert not wrong, errors


@backends("mosaic")
@both_gates
@pytest.mark.parametrize("d_final_size", [0, 1])
def test_a_repeated_key_from_a_state_of_zero(d_final_size, kda, backend):
    """GDN's gate then has a gradient that is hundreds of times smaller than its terms."""
    cases = [*itertools.product([0.25, 0.6, 0.92, 1.08, 1.5, 1.9, 2], [1e-4, 1e-2, 5])]
    beta, decay = map(list, zip(*cases, strict=True))
    inputs = inputs_of(1, 4096, V=64, H=len(cases), HV=len(cases), kda=kda, decay=decay)
    inputs["k"][:], inputs["beta"][:], inputs["initial_state"][:] = inputs["k"][:, :1], beta, 0
    d_out, d_final = random_cotangents(inputs)
    cotangents = d_out, d_final * d_final_size
    assert_close_by_head(run(inputs, cotangents, backend), expected(inputs, *cotangents))


@backends("mosaic")
@pytest.mark.parametrize("tokens", [50, 128, 3000])
def test_the_gate_where_few_keys_or_whole_tokens_take_turns(tokens, backend):
    cases = [*itertools.product([1, 2, 5], [0.5, 0.93], [1e-4, 1e-2])]
    counts, beta, decay = map(list, zip(*cases, strict=True))
    inputs = inputs_of(2, tokens, V=64, H=len(cases), HV=len(cases), decay=decay)
    inputs["beta"][:], inputs["initial_state"][:] = beta, 0
    for head, count in enumerate(counts):
        for x in (inputs["k"], inputs["q"][1:], inputs["v"][1:]):
            x[:, :, head] = x[:, np.arange(tokens) % count, head]
    cotangents = random_cotangents(inputs)
    got, want = run(inputs, cotangents, backend)["g"], expected(inputs, *cotangents)["g"]
    for row in range(2):
        assert_close_by_head({"g": got[row, None]}, {"g": want[row, None]})


@backends("interpret", "mosaic")
def test_no_decay_takes_the_slow_path(backend, optimised, monkeypatch):
    """The first head repeats its key, and the second only some channels of it."""

    def report(problem, work, ends):
        """The gate's gradient before the repair takes the place of beta's."""
        return work.found._replace(beta=work.found.g, g=repair(problem, work, ends).g)

    tokens, decay = (
        (128, [0.1, 15]) if backend == "interpret" else (4096, [0.1, 0.3, *DECAYS, 10, 15, 18, 30])
    )
    inputs = inputs_of(1, tokens, K=64, V=64, H=len(decay), HV=len(decay), decay=decay)
    inputs["k"][:, :, 0], inputs["initial_state"][:] = inputs["k"][0, 0, 0], 0
    inputs["k"][:, :, 1, :8] = inputs["k"][0, 0, 1, :8]
    cotangents = random_cotangents(inputs)[0], None
    with monkeypatch.context() as patch:
        patch.setattr(passes, "repair", report)
        # No other test has this scale, so none shares the patched program.
        got = run(inputs, cotangents, backend, scale=0.37)
    want = expected(inputs, *cotangents, scale=0.37)["g"]
    is_repaired = (got["g"] != got["beta"]).any(axis=(0, 1))
    assert is_repaired.tolist() == [True] + [False] * (len(decay) - 1)
    assert_close_by_head(*({"g": x[..., np.array(decay) <= 15]} for x in (got["g"], want)))


def check_repair(backend, lengths, names, **sizes):
    """The first key head repeats its key, and its first states lie along that."""
    ids = np.array([np.repeat([0, 1, 2, 3], x) for x in lengths], np.int32)
    inputs = inputs_of(*ids.shape, H=2, HV=4, raw=True, decay=[1e-4, 2, 1e-4, 2], **sizes)
    inputs["k"][:, :, 0], inputs["beta"][:] = (key := inputs["k"][0, 0, 0]), 3.5
    inputs["initial_state"][:, :2] = inputs["initial_state"][:, :2, :, :1] * key.astype("float32")
    inputs["initial_state"] /= 100
    d_out, d_final = random_cotangents(inputs)
    cotangents = d_out, d_final / 1000
    want = expected(inputs, *cotangents, segment_ids=ids)
    for name in BY_TOKEN[1:]:
        inputs[name][ids == 0] = np.nan
    got = run(inputs, cotangents, backend, segment_ids=ids)
    assert_close_by_head(*({x: y[x] for x in names} for y in (got, want)))


@backends("mosaic")
def test_a_repaired_head_has_no_effect_on_another_document(backend):
    ids = np.repeat([[1, 2, 3]], [200, 300, 200], axis=1).astype(np.int32)
    inputs = inputs_of(1, 700, decay=1e-4)
    cotangents = random_cotangents(inputs)
    first = run(inputs, cotangents, backend, segment_ids=ids)
    inputs["k"][ids == 2] = inputs["k"][0, 0]
    second, third = (run(inputs, cotangents, backend, segment_ids=ids) for _ in range(2))
    assert_same_bits(second, third)
    assert_same_bits(*({name: x[name][ids != 2] for name in BY_TOKEN} for x in (first, second)))


@backends("interpret", "mosaic")
def test_the_gate_where_a_key_repeats_and_all_but_erases(backend, optimised):
    check_repair(backend, [[1, 131, 0, 3]], ["g", "A_log", "dt_bias"], K=64, V=96)


@on_a_gpu
@pytest.mark.parametrize(("K", "V"), [(96, 192), (256, 96)])
def test_the_gate_where_a_key_repeats_in_documents(K, V, backend):
    check_repair(backend, [[3, 2100, 65, 132], [0, 2300, 0, 0]], ["g"], K=K, V=V)


@backends("mosaic")
@pytest.mark.parametrize(
    ("K", "V", "kda"),
    [(64, 64, True), (96, 192, False), (160, 96, True), (256, 256, False), (256, 256, True)],
)
def test_head_sizes(K, V, kda, backend):
    inputs = inputs_of(2, 150, K=K, V=V, HV=3, kda=kda, raw=True)
    inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in ("g", "beta")}
    cotangents, options = random_cotangents(inputs), {"lower_bound": -5.0 if kda else None}
    got = run(inputs, cotangents, backend, beta_scale=2.0, **options)
    want = expected(inputs, *cotangents, beta_scale=2.0, **options)
    # At K = 256 a head's sums come to a hundredth of their terms, whose rounding is no smaller.
    for name in () if kda else ("A_log", "dt_bias"):
        error, terms = got.pop(name) - want[name], np.linalg.norm(want["g"], axis=(0, 1))
        assert (abs(error) < 1e-2 * np.maximum(abs(want.pop(name)), terms / 2)).all()
    assert_close_by_head(got, want)


@backends("mosaic")
@both_gates
def test_inputs_and_gradients_of_any_size(kda, backend):
    """Each head has sizes of its own, and some have nothing in one place or another."""
    inputs = inputs_of(1, 200, H=8, HV=8, kda=kda)
    d_out, d_final = random_cotangents(inputs)
    sizes = [
        (inputs["v"], 2, [1e8, 1e-8, 1, 1, 1, 0, 1, 1]),
        (inputs["initial_state"], 1, [1e8, 0, 1e4, 1, 0, 1, 1, 1]),
        (d_out, 2, [1e-12, 1e6, 1, 0, 1e-6, 1, 1, 1]),
        (d_final, 1, [0, 1e6, 1e-6, 1, 0, 1, 1e3, 1]),
        (inputs["beta"], 2, [1, 1, 1, 1, 1e-6, 1, 1, 1]),
        (inputs["k"], 2, [1, 1, 1, 1, 1, 1, 1e4, 1e-4]),
    ]
    for x, axis, by_head in sizes:
        np.moveaxis(x, axis, -1)[:] *= np.array(by_head).astype(x.dtype)
    inputs["g"][:, 70::9, 7], inputs["g"][:, 1::9], inputs["beta"][:, ::4] = -np.inf, 0, 0
    inputs["q"][:, 5::11], inputs["k"][:, 3::11, :6] = 0, 0
    assert_close_by_head(run(inputs, (d_out, d_final), backend), expected(inputs, d_out, d_final))


@needs_mosaic
@pytest.mark.parametrize(("size", "fits"), [(128, True), (160, False)])
def test_gradients_that_do_not_fit_are_refused(size, fits):
    tokens = ReadyTokens(*(x[0] for x in list(inputs_of(1, 9, K=size, V=size).values())[:5]))
    arguments = tokens, np.zeros((1, 2, size, size)), Rule(), OTHER_GPUS["sm_89"]
    assert passes.obstacle(*arguments, keeps=False) is None
    assert ("do not fit in shared memory" in (passes.obstacle(*arguments) or "")) != fits


@on_a_gpu
def test_float16_without_the_l2norm(backend):
    inputs = inputs_of(2, 300, dtype="float16", decay=[1e-3, 1])
    inputs["k"] /= 12
    inputs["k"][:, 64:128] = 0
    check(inputs, backend, 3e-3, l2norm=False, scale=-0.5)


@backends("mosaic")
@both_gates
def test_bits_repeat_and_no_document_reaches_another(kda, backend):
    """There are more jobs than blocks."""
    ids = np.repeat([[1, 2, 3]], [700, 1001, 347], axis=1).astype(np.int32)
    inputs = inputs_of(1, 2048, H=16, HV=32, kda=kda, raw=True)
    cotangents = random_cotangents(inputs)
    first, second = (run(inputs, cotangents, backend, segment_ids=ids) for _ in range(2))
    assert_same_bits(first, second)
    plain = jaxgdn.gated_delta_rule(**inputs, segment_ids=ids, backend=backend)
    assert_same_bits(tuple(plain), (first["out"], first["final_state"]))
    inputs["v"][ids != 2] = np.nan
    spoiled = run(inputs, cotangents, backend, segment_ids=ids)
    assert_same_bits(*({name: x[name][ids == 2] for name in BY_TOKEN} for x in (first, spoiled)))


@backends("mosaic")
@pytest.mark.parametrize("offsets", [[5, 70, 70, 140], [0, 150, 0, 0]])
def test_offsets_that_leave_tokens_out(offsets, backend):
    inputs, states = inputs_of(1, 160), random_inputs(3, 1, K=128, V=128)["initial_state"]
    inputs["initial_state"], cotangents = states, (random_cotangents(inputs)[0], states)

    def rule(initial_state, backend, **arrays):
        options = {"use_qk_l2norm_in_kernel": True, "state_v_first": True, "backend": backend}
        return jaxgdn.fla_chunk_gated_delta_rule(
            *(arrays[name] for name in BY_TOKEN[1:]),
            *(None, initial_state, True),
            cu_seqlens=jnp.array(offsets),
            **options,
        )

    got, want = (through(rule, inputs, *cotangents, backend=x) for x in (backend, "xla"))
    assert_close_by_head(got, jax.tree.map(lambda x: np.asarray(x, float), want))
    assert not any(got[name][:, max(offsets) :].any() for name in BY_TOKEN)
