"""Verify in the forms that engines need: into their own buffers."""

import numpy as np
import oracle
import pytest
from helpers import (
    Model,
    assert_close,
    compiled_backends,
    conv_sequences,
    every_backend,
    ints,
    offsets,
    qwen,
)
from oracle import Oracle, f64

torch = pytest.importorskip("torch")

from torch_helpers import capture, tensors, within  # noqa: E402

from jaxgdn._ops.engines.verify import INTO_SLOTS  # noqa: E402
from jaxgdn._ops.layer.api import FUSED  # noqa: E402
from jaxgdn.torch import fused_sigmoid_gating_delta_rule_update  # noqa: E402
from jaxgdn.torch._ops.bridges import run  # noqa: E402
from pallas_kernels.spec import ConvAndNorm, Ring, Rule, Tokens  # noqa: E402

kinds = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
TREES = ints([-1, 0, 0, 1], [0, 0, 1, 2], [-1, 0, 0, 0])


def sglang_call(model, backend, tokens, pool, slots, cu, **more):
    qkv, a, b, A_log, dt_bias, slots, cu = tensors(backend, *tokens, slots, cu)
    q, k, v = qkv[None].split([model.H * model.K] * 2 + [model.HV * model.V], dim=-1)
    q, k, v = (x.unflatten(-1, (-1, n)) for x, n in ((q, model.K), (k, model.K), (v, model.V)))
    weights = {"A_log": A_log.view(1, 1, -1, 1), "dt_bias": dt_bias.flatten()}
    return fused_sigmoid_gating_delta_rule_update(
        **{"q": q, "k": k, "v": v, "a": a.flatten(1), "b": b[None], "cu_seqlens": cu, **weights},
        **{"softplus_beta": 1.0, "softplus_threshold": 20.0, "backend": backend} | more,
        initial_state_source=pool,
        initial_state_indices=slots,
        use_qk_l2norm_in_kernel=True,
        is_kda=model.kda,
    )[0]


def verify_into_slots(*operands, **options):
    run(INTO_SLOTS, Tokens(*operands[:5]), *operands[5:-1], out=operands[-1], **options)


def sevens(backend, *shapes):
    return tensors(backend, *(np.full(shape, 7, np.float32) for shape in shapes))


@every_backend
@kinds
def test_trees_fill_snapshots_and_leave_the_pool(backend, kda):
    model = Model(kda=kda)
    tokens, states, slots, cu = model.tokens(13), model.pool(3), ints(2, -1, 0), offsets(4, 4, 4)
    pool, parents, rows = tensors(backend, states, TREES, ints(3, 0, 1, 2, 2))
    [snapshots] = sevens(backend, (4, 5, *states.shape[1:]))
    scratch = {"intermediate_states_buffer": snapshots, "intermediate_state_indices": rows}
    scratch |= {"retrieve_parent_token": parents, "disable_state_update": True}
    out = sglang_call(model, backend, tokens, pool, slots, cu, **scratch)

    truth, want = Oracle(states), np.full(snapshots.shape, 7.0)
    assert_close(out, truth.verify(tokens, slots, cu, TREES))
    want[3, :4], want[1, :4] = truth.drafts[2], truth.drafts[0]
    assert_close(snapshots, want)
    np.testing.assert_array_equal(f64(pool), states)


@every_backend
@kinds
def test_records_and_raw_rings_rebuild_the_updated_state(backend, kda):
    model = Model(kda=kda)
    (HV, V, K), gate, slots, cu = (2, 64, 64), model.gate_shape[1:], ints(1, 0, 2), offsets(3, 0, 5)
    tokens, states = model.tokens(8), model.pool(3)
    pool, rows = tensors(backend, states, ints(1, 2, 0))
    u, k, g = sevens(backend, (3, 4, HV, V), (3, 4, HV, K), (3, 4, HV, *gate))
    raw = sevens(backend, (3, HV, 4, V), (3, 1, 4, K), (3, HV, 4, *gate), (3, HV, 4))
    buffers = {"u_states_buffer": u, "k_states_buffer": k, "g_states_buffer": g}
    buffers |= dict(
        zip([f"replayssm_{x}" for x in ("rawv", "rawk", "g", "beta")], raw, strict=True)
    )
    more = {"intermediate_state_indices": rows, "cache_ring": True, **buffers}
    out = sglang_call(model, backend, tokens, pool, slots, cu, **more)

    truth = Oracle(states)
    assert_close(out, truth.prefill(tokens, slots, cu))
    assert_close(pool, truth.pool)
    state = f64(states[1])
    for delta, key, log in zip(*(f64(x)[1, :3] for x in (u, k, g)), strict=True):
        state = state * np.exp(log).reshape(HV, 1, -1) + delta[:, :, None] * key[:, None]
    assert_close(state, truth.pool[1])
    values, keys, logs, betas = (f64(x)[2].swapaxes(0, 1) for x in raw)  # Four of five drafts fit.
    np.testing.assert_array_equal(values.reshape(4, -1), tokens[0][3:7, 2 * K :])
    np.testing.assert_array_equal(keys[:, 0], tokens[0][3:7, K : 2 * K])
    assert_close(logs, f64(g)[0])
    assert_close(betas, oracle.sigmoid(f64(tokens[2][3:7])))
    assert all((x[2] == 7).all() and (x[1, 3] == 7).all() for x in (u, k, g))
    assert all((x[0] == 7).all() for x in raw)


@compiled_backends
def test_beta_is_rounded_only_when_asked(backend):
    model = Model(dtype="bfloat16")
    qkv, a, b, *weights = model.tokens(1)
    for rounds, want in ((False, 0.7310586), (True, 0.73046875)):
        raw = sevens(backend, (1, 2, 1, 64), (1, 1, 1, 64), (1, 2, 1), (1, 2, 1))
        more = dict(
            zip([f"replayssm_{x}" for x in ("rawv", "rawk", "g", "beta")], raw, strict=True)
        )
        more |= {"cache_ring": True, "round_beta_to_input_dtype": rounds}
        tokens, [pool] = (qkv, a, np.ones_like(b), *weights), tensors(backend, model.pool(1))
        sglang_call(model, backend, tokens, pool, ints(0), offsets(1), **more)
        np.testing.assert_allclose(f64(raw[3]), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("more", "error", "message"),
    [
        ({"softplus_beta": 2.0}, NotImplementedError, "`softplus_beta`"),
        ({"match_cutedsl_decode": True}, NotImplementedError, "`match_cutedsl_decode`"),
        ({"scale": 0.0}, AssertionError, "scale must be positive"),
        ({"cache_ring": True}, AssertionError, "per-layer ring views"),
        ({"retrieve_parent_token": torch.zeros(1, 2).int()}, ValueError, "needs a buffer"),
        ({"u_states_buffer": torch.zeros(1, 2, 2, 64)}, TypeError, "`intermediate_state_indices`"),
        (
            {"intermediate_states_buffer": torch.zeros(1, 2, 2, 64, 32)}
            | {"intermediate_state_indices": torch.zeros(1).int()},
            ValueError,
            "`intermediate_states_buffer` must have shape",
        ),
    ],
)
def test_bad_input_is_named_and_writes_nothing(more, error, message):
    model, [pool] = Model(), sevens("xla", (1, 2, 64, 64))
    with pytest.raises(error, match=message):
        sglang_call(model, "xla", model.tokens(2), pool, ints(0), offsets(2), **more)
    assert (pool == 7).all()


@every_backend
@kinds
def test_each_draft_leaves_its_state_in_a_slot(backend, kda):
    model = Model(kda=kda, V=128 if backend == "mosaic" else 64)
    tokens, states, cu = model.tokens(8), model.pool(8), offsets(3, 2, 2)
    slots, accepted = ints([4, 1, 6], [-1, -1, -1], [2, -1, 7]), ints(2, 1, 3)
    pool, buffer = within(tensors(backend, states)[0], gap=256)
    [out] = sevens(backend, (8, model.HV, model.V))
    operands = *tensors(backend, *tokens), pool, *tensors(backend, slots, cu, accepted), out
    verify_into_slots(*operands, rule=Rule(beta_scale=2.0), backend=backend)

    truth = Oracle(states, beta_scale=2.0)
    assert_close(out, truth.verify(tokens, ints(1, -1, 7), cu))
    truth.pool[[4, 1, 6, 2]] = [*truth.drafts[1], truth.drafts[7][0]]
    assert_close(pool, truth.pool)
    assert (buffer.view(8, -1)[:, -256:] == 7).all()


@every_backend
def test_a_start_from_outside_a_rows_slots_gives_nan(backend):
    model = Model()
    tokens, states, cu = model.tokens(4), model.pool(3), offsets(1, 1, 1, 1)
    slots, accepted = ints([0], [1], [-1], [2]), ints(0, 1, 5, 2)
    [pool], [out] = tensors(backend, states), sevens(backend, (4, model.HV, model.V))
    operands = *tensors(backend, *tokens), pool, *tensors(backend, slots, cu, accepted), out
    verify_into_slots(*operands, rule=Rule(), backend=backend)
    assert out[[0, 3]].isnan().all() and pool[[0, 2]].isnan().all()
    assert_close(out[1:3], Oracle(states).verify(tokens, ints(-1, 1, -1, -1), cu)[1:3])


@every_backend
@pytest.mark.parametrize("replays", [False, True], ids=["plain", "replay"])
def test_the_fused_step_without_its_norm(backend, replays):
    model, slots = Model(), ints(1, -1)
    states, history = model.pool(2), model.normal(2, model.width, 3)
    weight, truth = model.normal(model.width, 4), Oracle(states)
    pool, conv_state, conv_weight, rows = tensors(backend, states, history, weight, slots)
    ring = Ring(*sevens(backend, (2, 2, 4, 64), (2, 1, 4, 64), (2, 2, 4)), None)
    for step in range(1 + replays):
        raw, *gates = model.tokens(2)
        cursors = tensors(backend, ints(step, 0), ints(step, 0)) if replays else (None, None)
        ends = ConvAndNorm(None, conv_weight, None, None, conv_state)
        operands = Tokens(*tensors(backend, raw, *gates)), ends, pool, ring if replays else None
        out, *_ = run(FUSED, *operands, rows, *cursors, rule=Rule(), norm=None, backend=backend)
        qkv, history = conv_sequences(raw, weight, history, None, slots, offsets(1, 1))
        assert_close(out, truth.decode((qkv, *gates), slots))
    assert_close(pool, truth.pool)
    assert_close(conv_state, history)


@pytest.mark.gpu
def test_a_graph_of_verify_follows_its_slots():
    model = qwen()
    tokens, states, cu = model.tokens(4), model.pool(4), offsets(2, 2)
    *given, pool, slots, packing, accepted = tensors(
        "mosaic", *tokens, states, ints([-1, -1], [-1, -1]), cu, ints(1, 1)
    )
    out = given[0].new_empty(4, model.HV, model.V)
    operands = *given, pool, slots, packing, accepted, out
    graph, _ = capture(lambda: verify_into_slots(*operands, rule=Rule(), backend="mosaic"))
    slots[1] = torch.tensor([3, 0])
    graph.replay()
    truth = Oracle(states)
    assert_close(out, truth.verify(tokens, ints(-1, 3), cu), 1e-2)
    assert_close(pool[[3, 0]], np.stack(truth.drafts[3]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model", [qwen(H=16, HV=32, state="bfloat16"), qwen(H=3, HV=3, K=96, V=192, kda=True)], ids=str
)
def test_long_sequences_and_other_heads(model):
    tokens, states, slots, cu = model.tokens(40), model.pool(3), ints(2, 0), offsets(33, 7)
    [pool], truth = tensors("mosaic", states), Oracle(states)
    out = sglang_call(model, "mosaic", tokens, pool, slots, cu)
    assert_close(out, truth.prefill(tokens, slots, cu), 1e-2)
    assert_close(pool, truth.pool, 1e-2)
