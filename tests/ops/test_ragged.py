import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Model, assert_close, cache_for, compiled_backends, ints, offsets, true_pool
from oracle import Oracle

import jaxgdn


@pytest.fixture(params=["jaxgdn", "jaxgdn.torch"])
def api(request):
    if request.param.endswith("torch"):
        pytest.importorskip("torch")
    return importlib.import_module(request.param)


def layout_of(api, lens=(4, 3, 2), **options):
    return api.RaggedVerifyLayout.from_verify_lens(
        verify_lens_cpu=lens, device=None, grid=[8, 16, 32], **options
    )


def test_capture_lengths_and_tiers(api):
    assert api.build_capture_verify_lens(num_tokens=10, num_slots=4, num_draft_tokens=4) == [
        3,
        3,
        2,
        2,
    ]
    assert [api.round_up_grid(n, [8, 16, 32]) for n in (8, 9)] == [8, 16]
    assert layout_of(api, graph_num_tokens_floor=17).graph_num_tokens == 32


@pytest.mark.parametrize(
    ("rows", "cap", "lens"),
    [
        (3, None, [4, 3, 9]),
        (3, 4, [4, 3, 4]),
        (4, 4, [4, 3, 2, 4]),
        (5, None, [4, 3, 2, 4, 3]),
        (12, None, [4, 3, 2, *[1] * 7, 0, 0]),
    ],
)
def test_bucket_padding(api, rows, cap, lens):
    padded = layout_of(api).padded_to_bucket(padded_bs=rows, cap=cap)
    assert padded.verify_lens.tolist() == lens and "int32" in str(padded.qo_indptr_device.dtype)
    assert padded.qo_indptr_device.tolist() == offsets(*lens).tolist()
    assert padded.extend_start_loc.tolist() == offsets(*lens)[:-1].tolist()
    assert (padded.bs, padded.graph_num_tokens, padded.verify_lens_cpu) == (rows, 16, None)
    assert padded.total_verify_tokens == (None if cap else 16)


def test_geometry_and_graph_key(api):
    layout = layout_of(api)
    seq_lens = layout_of(api, (1, 2, 3)).verify_lens * 10
    *arrays, longest = api.build_ragged_target_verify_geometry(seq_lens=seq_lens, layout=layout)
    assert [x.tolist() for x in arrays] == [
        [14, 23, 32],
        [0, 4, 7, 9],
        [0, 14, 37, 69],
    ] and longest == 4
    assert api.compute_target_verify_graph_key(bs=4, num_draft_tokens=4, ragged_layout=layout) == (
        16,
        16,
    )
    assert api.compute_target_verify_graph_key(bs=3, num_draft_tokens=4, ragged_layout=None) == (
        3,
        12,
    )


def test_modes(api, monkeypatch):
    monkeypatch.delenv("SGLANG_RAGGED_VERIFY_MODE", raising=False)
    assert api.read_ragged_verify_mode() is api.RaggedVerifyMode.STATIC
    plans = [
        api.plan_verify(mode, layout_of(api), num_draft_tokens=4) for mode in api.RaggedVerifyMode
    ]
    assert [[x.tolist() for x in plan] for plan in plans] == [
        [[0, 4, 8, 12], [4, 4, 4]],
        [[0, 4, 8, 12], [4, 3, 2]],
        [[0, 4, 7, 9], [4, 3, 2]],
    ]
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "dense")
    with pytest.raises(ValueError, match="invalid SGLANG_RAGGED_VERIFY_MODE"):
        api.read_ragged_verify_mode()


def capture_lens(tokens, slots):
    return lambda api: api.build_capture_verify_lens(
        num_tokens=tokens, num_slots=slots, num_draft_tokens=4
    )


def changed(**fields):
    return lambda api: dataclasses.replace(layout_of(api), **fields)


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (
            capture_lens(32, 4),
            ValueError,
            "capture layout cannot pack num_tokens=32 into 4 rows of at most 4 tokens",
        ),
        (capture_lens(3, 4), ValueError, "capture layout needs"),
        (lambda api: api.round_up_grid(1, []), ValueError, "non-empty grid"),
        (lambda api: api.round_up_grid(9, [8]), ValueError, "exceeds max grid tier"),
        (lambda api: layout_of(api, ()), ValueError, "at least one request"),
        (lambda api: layout_of(api, (2, 0)), ValueError, "verify the anchor"),
        (changed(cap=3), ValueError, "exceeding cap"),
        (changed(total_verify_tokens=8), ValueError, r"!= sum\(verify_lens_cpu\)"),
        (changed(graph_num_tokens=8), ValueError, "exceeds graph_num_tokens"),
        (lambda api: layout_of(api).padded_to_bucket(padded_bs=2), AssertionError, "cannot hold"),
        (
            lambda api: api.compute_target_verify_graph_key(
                bs=3, num_draft_tokens=4, ragged_layout=layout_of(api)
            ),
            AssertionError,
            "exceeds full block",
        ),
    ],
)
def test_errors(api, call, error, phrase):
    with pytest.raises(error, match=phrase):
        call(api)


@compiled_backends
def test_one_program_for_each_tier_serves_every_split(backend):
    model, slots, drafts = Model(), ints(2, 0, 1, -1), 4
    cache = cache_for(model, 3, 8)
    oracle = Oracle(cache.pool)

    @jax.jit
    def one_round(tokens, cache, layout):
        padded = layout.padded_to_bucket(padded_bs=4, cap=drafts)
        plan = jaxgdn.plan_verify("compact", padded, num_draft_tokens=drafts)
        out, cache = jaxgdn.verify(
            *tokens, cache, slots, plan.cu_seqlens, max_draft=drafts, backend=backend
        )
        return out, jaxgdn.commit(cache, slots, jnp.minimum(plan.max_accepted, 3), backend=backend)

    tiers = set()
    for _ in range(20):
        lens = model.rng.integers(1, drafts + 1, 3)
        layout = layout_of(jaxgdn, lens)
        tiers.add(layout.graph_num_tokens)
        tokens = model.tokens(layout.graph_num_tokens)
        out, cache = one_round(tokens, cache, layout)
        assert_close(out, oracle.verify(tokens, slots[:3], offsets(*lens)))
        oracle.commit(slots[:3], np.minimum(lens, 3))
    assert_close(true_pool(cache), oracle.pool)
    assert one_round._cache_size() == len(tiers) == 2
