import functools

import jax
import numpy as np
import pytest
from helpers import (
    ROUNDING,
    assert_close,
    backends,
    cast,
    compiled_backends,
    every_backend,
    ints,
    needs_mosaic,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import f64, grouped_top_k, sigmoid, sorted_routes

import jaxgdn


def check_sort(ids, experts, is_ep, backend):
    got = jaxgdn.moe_permute_prepare(ids, experts, is_ep=is_ep, backend=backend)
    for array, want in zip(got, sorted_routes(ids, experts, is_ep), strict=True):
        assert array.dtype == np.int32
        np.testing.assert_array_equal(array, want)


@every_backend
def test_sglangs_example(backend):
    prepare = functools.partial(
        jaxgdn.moe_permute_prepare, ints(2, -1, 0, 2, -1, 1), 3, backend=backend
    )
    assert [x.tolist() for x in prepare(is_ep=True)] == [[0, 1, 2, 4], [2, -2, 0, 3, -1, 1]]
    assert [x.tolist() for x in prepare()] == [[2, 3, 4, 6], [4, 0, 2, 5, 1, 3]]


@every_backend
@pytest.mark.parametrize(
    ("ids", "counts"),
    [
        ([[2, -1], [0, 2], [4, 0]], [2, 0, 2, 0]),
        ([[-1, -1]] * 3, [0, 0, 0, 0]),
        ([[2**31 - 1, -(2**31)]] * 3, [0, 0, 0, 0]),
        ([[3, 3]] * 3, [0, 0, 0, 6]),
        (np.zeros((0, 2)), [0, 0, 0, 0]),
    ],
)
def test_ids_outside_the_experts_are_counted_nowhere(ids, counts, backend):
    ids = cast(ids, "int32")
    offsets, src2dst = jaxgdn.moe_permute_prepare(ids, 4, is_ep=True, backend=backend)
    assert np.diff(offsets).tolist() == counts
    np.testing.assert_array_equal(src2dst < 0, ((ids < 0) | (ids >= 4)).ravel())


def test_is_ep_has_no_position():
    """From torch that place is `use_int64_offset`'s."""
    with pytest.raises(TypeError, match="positional"):
        jaxgdn.moe_permute_prepare(ints(0, -1), 2, True)
    with pytest.raises(TypeError, match="positional"):
        jaxgdn.moe_permute(np.ones((1, 8), np.float32), ints([0, -1]), 2, True)


@every_backend
@settings(max_examples=4)
@given(st.integers(1, 1024), st.integers(1, 2500), st.booleans(), st.floats(0.2, 8))
def test_any_size_and_skew(backend, experts, count, is_ep, skew):
    ids = np.random.default_rng(count).random(count) ** skew * (experts + 3) - 2
    check_sort(cast(np.floor(ids), "int32"), experts, is_ep, backend)


@compiled_backends
@pytest.mark.parametrize(
    ("count", "experts"), [(1025, 1), (81_920, 512), (300_001, 255), (2**22, 1024)]
)
def test_large_inputs(count, experts, backend):
    ids = np.random.default_rng(0).integers(-1, experts + 1, count, dtype=np.int32)
    check_sort(ids, experts, True, backend)
    check_sort(ids * 0, experts, False, backend)


@needs_mosaic
def test_inputs_past_the_kernels_limits_are_refused_by_name():
    ids = jax.ShapeDtypeStruct((2**22 + 1,), np.int32)
    with pytest.raises(ValueError, match="up to 4194304 ids"):
        jax.eval_shape(lambda x: jaxgdn.moe_permute_prepare(x, 8, backend="mosaic"), ids)
    with pytest.raises(ValueError, match="up to 1024 experts"):
        jaxgdn.moe_permute_prepare(ints(0), 1025, backend="mosaic")


def test_ids_must_be_int32():
    with pytest.raises(TypeError, match=r"topk_ids must be int32, got int64.*astype\(jnp.int32\)"):
        jaxgdn.moe_permute_prepare(np.zeros(3, np.int64), 4)


def test_int64_offsets_need_x64():
    with pytest.raises(ValueError, match="x64"):
        jaxgdn.moe_permute_prepare(ints(0), 4, use_int64_offset=True)
    with jax.enable_x64():
        offsets, src2dst = jaxgdn.moe_permute_prepare(ints(1, 0), 2, use_int64_offset=True)
    assert (offsets.dtype, offsets.tolist(), src2dst.dtype) == (np.int64, [0, 1, 2], np.int32)


@every_backend
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "options"),
    [
        (3, 512, 10, {}),
        (9, 70, 4, {"renormalize": False}),
        (6, 256, 8, {"scoring": "sigmoid", "scale": 2.446}),
        (0, 8, 2, {}),
    ],
)
def test_route(tokens, experts, top_k, options, backend):
    rng, is_sigmoid = np.random.default_rng(0), "scoring" in options
    logits = cast(rng.integers(-40, 40, (tokens, experts)) / 8, "bfloat16")  # With many ties.
    bias = cast(rng.integers(0, 2, experts) / 3, "float32") if is_sigmoid else None
    scores = sigmoid(f64(logits)) if is_sigmoid else np.exp(f64(logits))
    ids = np.argsort(-(scores + bias) if is_sigmoid else -scores, axis=1, kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    weights /= (weights if options.get("renormalize", True) else scores).sum(axis=1, keepdims=True)

    routing = jaxgdn.route(logits, top_k, bias, backend=backend, **options)
    assert routing.topk_ids.dtype == np.int32
    np.testing.assert_array_equal(routing.topk_ids, ids)
    assert_close(routing.topk_weights, weights * options.get("scale", 1))
    for got, want in zip(routing[2:], sorted_routes(ids, experts, False), strict=True):
        np.testing.assert_array_equal(got, want)


def check_route(tokens, experts, top_k, backend):
    """Its tokens have no ties, a few, many, or nothing else. Some favour neighbouring experts."""
    rng, kind = np.random.default_rng(tokens), np.arange(tokens)[:, None] % 6
    x = rng.standard_normal((tokens, experts))
    odd = rng.choice([np.nan, -np.inf, 0.0, -0.0], x.shape, p=[0.48, 0.5, 0.01, 0.01])
    kinds = x, np.round(8 * x), np.round(x), 0 * x, np.sort(x), odd
    logits = cast(np.choose(kind, kinds), "float32")
    ids = np.argsort(-np.where(np.isnan(logits), -1e30, logits), axis=1, kind="stable")[:, :top_k]
    routing = jaxgdn.route(logits, top_k, backend=backend)
    for got, want in zip(routing[1:], (ids, *sorted_routes(ids, experts, False)), strict=True):
        np.testing.assert_array_equal(got, want)


@every_backend
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(6, 1024, 32), (34, 128, 1), (33, 384, 7), (6, 3, 3)]
)
def test_route_with_every_kind_of_tie(tokens, experts, top_k, backend):
    check_route(tokens, experts, top_k, backend)


@backends("xla", "mosaic", "mosaic-portable")
@pytest.mark.parametrize("tokens", [1, 4, 5, 8, 9, 32, 33, 64, 65])
def test_route_on_both_sides_of_each_change_of_kernel(tokens, backend):
    check_route(tokens, 512, 10, backend)


@every_backend
@pytest.mark.parametrize(
    ("tokens", "experts", "groups", "top_groups"), [(4, 256, 8, 4), (9, 120, 3, 2), (7, 60, 10, 3)]
)
def test_route_within_the_best_groups(tokens, experts, groups, top_groups, backend):
    rng = np.random.default_rng(0)
    logits = cast(rng.integers(-20, 20, (tokens, experts)) / 8, "bfloat16")
    bias = np.tile(cast(rng.random(experts // groups) - 1, "float32"), groups)
    logits[0], logits[1] = 0, np.tile(logits[1, : experts // groups], groups)  # All groups tie.
    weights, ids = grouped_top_k(logits, bias, 8, groups, top_groups)
    options = {"scoring": "sigmoid", "scale": 2.5, "groups": groups, "top_groups": top_groups}
    routing = jaxgdn.route(logits, 8, bias, backend=backend, **options)
    np.testing.assert_array_equal(routing.topk_ids, ids)
    assert_close(routing.topk_weights, 2.5 * weights / weights.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(routing.src2dst, sorted_routes(ids, experts, False)[1])


@every_backend
def test_a_group_counts_its_best_two_and_closed_groups_stay_closed(backend):
    logits = cast([[9, -9, 1, 1, 0, 0], [np.nan, 9, 0, 0, -1, 0], [0, 0, -9, -9, 1, 0]], "float32")
    options = {"scoring": "sigmoid", "groups": 3, "backend": backend}
    ids = jaxgdn.topk_gating(logits, 2, top_groups=1, **options)[1]
    assert ids.tolist() == [[2, 3], [2, 3], [4, 5]]
    bias = cast([-np.inf] * 3 + [0] + [-np.inf] * 2, "float32")
    ids = jaxgdn.topk_gating(logits[:1], 2, bias, top_groups=1, **options)[1]
    assert ids.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"top_groups": None}, "`groups` and `top_groups` must be given together"),
        ({"scoring": "softmax"}, "`groups` needs scoring='sigmoid'"),
        ({"top_groups": 5}, "`top_groups` = 5 exceeds"),
        ({"groups": 5}, "`groups` = 5 must divide"),
        ({"groups": 12}, "`groups` = 12 must divide"),
        ({"top_groups": 1}, "`top_k` = 4 exceeds the 3 experts"),
    ],
)
def test_bad_groups(options, phrase):
    options = {"scoring": "sigmoid", "groups": 4, "top_groups": 2} | options
    with pytest.raises(ValueError, match=phrase):
        jaxgdn.topk_gating(np.zeros((1, 12), np.float32), 4, **options)


@every_backend
def test_gating_ranks_nan_low_and_never_repeats_an_id(backend):
    logits = cast([[np.nan, -np.inf, 1, -np.inf], [-0.0, 0.0, -0.0, 0.0]], "float32")
    weights, ids = jaxgdn.topk_gating(logits, 4, backend=backend)
    assert ids.tolist() == [[2, 0, 1, 3], [0, 1, 2, 3]]
    np.testing.assert_allclose(weights, [[1, 0, 0, 0], [0.25] * 4])


@every_backend
@pytest.mark.parametrize(("hidden", "dtype"), [(1040, "bfloat16"), (7, "float32")])
def test_permute_and_back(hidden, dtype, backend):
    rng, ids = np.random.default_rng(0), cast([[2, -1], [0, 2], [4, 0]], "int32")
    inputs, weights = cast(rng.normal(size=(3, hidden)), dtype), cast(rng.random((3, 2)), "float32")
    rows, src2dst, offsets = jaxgdn.moe_permute(inputs, ids, 4, backend=backend)
    assert offsets.tolist() == [0, 2, 2, 4, 4] and not rows[4:].any()
    np.testing.assert_array_equal(f64(rows[:4]), f64(inputs[[1, 2, 0, 1]]))
    out = jaxgdn.moe_unpermute(rows.at[4:].set(np.nan), src2dst, ids, weights, 2.0, backend=backend)
    kept = (weights * ((ids >= 0) & (ids < 4))).sum(axis=1, keepdims=True)
    assert_close(out, 2 * kept * f64(inputs), ROUNDING[dtype])


@backends("xla", "mosaic")
def test_unpermute_accumulates_in_float32(backend):
    rows = cast([[256.0]] + [[1.0]] * 8, "bfloat16")  # In bfloat16, 256 + 1 is 256.
    ones = np.ones((1, 9), np.float32)
    assert jaxgdn.moe_unpermute(rows, ints(*range(9)), ones, ones, backend=backend).item() == 264


@every_backend
def test_tiny_sigmoids_keep_their_order_and_their_ratios(backend):
    logits = np.full((3, 8), -200, np.float32)
    logits[0, [5, 2, 7]] = -100, -101, -102
    logits[1, [6, 1, 3]] = -68, -70, -150
    logits[2] = -np.inf
    weights, ids = jaxgdn.topk_gating(logits, 3, scoring="sigmoid", backend=backend)
    assert ids.tolist() == [[5, 2, 7], [6, 1, 3], [0, 1, 2]]
    assert_close(weights, [[0.66524096, 0.24472847, 0.09003057], [0.880797, 0.119203, 0], [0] * 3])
