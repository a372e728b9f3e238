import jax
import numpy as np
import oracle
import pytest
from helpers import (
    ROUNDING,
    Model,
    assert_close,
    assert_same_bits,
    cache_for,
    compiled_backends,
    conv_inputs,
    conv_sequences,
    every_backend,
    ints,
    needs_mosaic,
    offsets,
    on_device,
    true_pool,
)
from oracle import Oracle, f64

import jaxgdn


@every_backend
@pytest.mark.parametrize(
    ("width", "dtype", "activation"), [(4, "bfloat16", "silu"), (2, "float32", None)]
)
def test_conv_decode(width, dtype, activation, backend):
    x, weight, state, bias = conv_inputs(3, width=width, dtype=dtype)
    x[1], slots = np.nan, ints(3, -1, 0)
    out, new = jaxgdn.conv_decode(
        x, weight, state, slots, bias, activation=activation, backend=backend
    )
    want = conv_sequences(x, weight, state, bias, slots, range(4), silu=activation)
    assert_close(out, want[0], ROUNDING[dtype])
    assert_same_bits(new, want[1])


@every_backend
def test_a_wider_state_keeps_its_other_columns(backend):
    x, taps, state = (np.float32(y) for y in ([[4]], [[1000, 100, 10, 1]], [[[1, 2, 3, 9, 9]]]))
    options = {"activation": None, "backend": backend}
    for out, new in (
        jaxgdn.conv_decode(x, taps, state, ints(0), **options),
        jaxgdn.conv_prefill(x, taps, state, ints(0), ints(0, 1), **options),
    ):
        assert (out.tolist(), new.tolist()) == ([[1234]], [[[2, 3, 4, 9, 9]]])


@every_backend
def test_conv_prefill(backend):
    x, weight, state, bias = conv_inputs(90, channels=100)
    slots, cu, fresh = ints(1, 2, -1, 0, 3), offsets(2, 0, 5, 78, 1), ints(0, 0, 0, 1, 1)
    state[[0, 3]] = np.nan
    out, new = jaxgdn.conv_prefill(x, weight, state, slots, cu, fresh, bias, backend=backend)
    want = conv_sequences(x, weight, state, bias, slots, cu, fresh)
    assert_close(out, want[0])
    assert_same_bits(new + 0.0, want[1] + 0.0)


@every_backend
@pytest.mark.parametrize(
    ("channels", "width", "dtype"),
    [(1032, 4, "bfloat16"), (130, 2, "float16"), (7, 3, "bfloat16"), (16, 9, "float32")],
)
def test_conv_prefill_with_any_channels_and_saves(channels, width, dtype, backend):
    x, weight, state, bias = conv_inputs(75, channels, width, dtype)
    state = np.concatenate([state, -state])
    slots, cu, fresh = ints(1, -1, 2, 0), 1 + offsets(67, 2, 3, 1), ints(0, 0, 0, 1)
    saves = {"save_at": ints(65, 1, 1, 1), "save_slots": ints(4, 5, 6, 7)}
    x[[0, 68, 69, 74]] = np.nan  # The tokens of no live row.
    out, new = jaxgdn.conv_prefill(
        x, weight, state, slots, cu, fresh, bias, **saves, backend=backend
    )
    want, final = conv_sequences(x, weight, state, bias, slots, cu, fresh)
    for row, cut in ((0, 65), (2, 1), (3, 1)):
        prefix = slots[row:][:1], [cu[row], cu[row] + cut], fresh[row:]
        final[4 + row] = conv_sequences(x, weight, state, bias, *prefix)[1][slots[row]]
    assert_close(out, want, ROUNDING[dtype])
    assert_same_bits(new + 0.0, final + 0.0)


@compiled_backends
def test_conv_prefill_has_the_same_bits_however_a_sequence_is_packed(backend):
    x, weight, state, bias = conv_inputs(300, 1280, dtype="bfloat16")

    def run(x, state, slots, cu):
        return jaxgdn.conv_prefill(x, weight, state, slots, cu, None, bias, backend=backend)

    out, new = run(x, state, ints(1, 2), offsets(37, 263))
    head, between = run(x[37:107], state, ints(2), offsets(70))
    tail, last = run(x[107:], between, ints(2), offsets(193))
    assert_same_bits((np.concatenate([head, tail]), last[2]), (out[37:], new[2]))


@every_backend
@pytest.mark.parametrize("cu", [(-9, 5, 2**31 - 1), (12, 3, 7), (2**31 - 1, -(2**31), 0)])
def test_wild_offsets_keep_conv_prefill_in_its_slots(cu, backend):
    x, weight, state, bias = conv_inputs(12, 8)
    saves = {"save_at": ints(-(2**31), 2**31 - 1), "save_slots": ints(4, 2)}
    _, new = jaxgdn.conv_prefill(
        x, weight, state, ints(1, 0), on_device(*cu), None, bias, **saves, backend=backend
    )
    assert_same_bits(new[3], state[3])
    assert np.isnan(new[2]).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("offset", "gap"), [(8, 8), (4, 4), (2, 0), (1, 3), (0, 1)])
def test_conv_prefill_reads_a_torch_view_at_any_alignment(offset, gap):
    torch, gdn = pytest.importorskip("torch"), pytest.importorskip("jaxgdn.torch")
    shapes = (150, offset + 1040 + gap), (1040, 4), (3, 1040, 3)
    merged, weight, state = (torch.randn(x, device="cuda", dtype=torch.bfloat16) for x in shapes)
    view, cu = merged[:, offset : offset + 1040], torch.tensor([0, 9, 150], device="cuda")

    def run(x, state):
        options = {"has_initial_state": cu[1:] > 0, "backend": "mosaic"}
        return gdn.causal_conv1d_fn(x.T, weight, None, state, cu, **options), state

    for got, want in zip(run(view, state.clone()), run(view.contiguous(), state), strict=True):
        assert torch.equal(got, want)


@every_backend
@pytest.mark.parametrize("tree", [False, True])
def test_conv_verify_is_rolled_back_by_commit(tree, backend):
    model, slots, cu = Model(HV=1), ints(2, 0, -1), offsets(4, 2, 1)
    x, weight, state, bias = conv_inputs(8)
    parents = np.array([[-1, 0, 0, 2], [-1, -1, 0, 0], [-1] * 4], np.int32) if tree else None
    lines = (
        [[0], [0, 1], [0, 2], [0, 2, 3], [4], [5]]
        if tree
        else [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [4], [4, 5]]
    )
    drafts = np.full((4, 4, 130), np.nan, np.float32)
    out, drafts = jaxgdn.conv_verify(
        x, weight, state, drafts, slots, cu, bias, parents=parents, backend=backend
    )
    along = [oracle.conv(state[2 if line[0] < 4 else 0], x[line], weight, bias) for line in lines]
    assert_close(out, [*(y[-1] for y, _ in along), *np.zeros((2, 130))])

    _, cache = jaxgdn.verify(
        *model.tokens(8), cache_for(model, 4, 4), slots, cu, max_draft=4, parents=parents
    )
    accepted = np.array([[0, 2, 3], [1, -1, -1], [0, -1, -1]], np.int32) if tree else ints(2, 2, 1)
    want = f64(state)
    want[2], want[0] = along[3 if tree else 1][1], along[5][1]
    assert_same_bits(
        jaxgdn.conv_commit(state, drafts, cache, slots, accepted, backend=backend), want
    )


@every_backend
@pytest.mark.parametrize(
    ("size", "dtype", "activation"), [(128, "bfloat16", "silu"), (50, "float32", "sigmoid")]
)
def test_gated_norm(size, dtype, activation, backend):
    normal = Model().normal
    x, z, weight = normal(7, 3, size, dtype=dtype), normal(7, 3, size, dtype=dtype), normal(size)
    out = jaxgdn.gated_rms_norm(x, z, weight, eps=0.1, activation=activation, backend=backend)
    assert_close(out, oracle.gated_norm(x, z, weight, 0.1, activation), ROUNDING[dtype])


def check_fused(model, ring_length, steps, backend):
    _, weight, conv_state, bias = conv_inputs(0, model.width, dtype=model.dtype)
    state = cache_for(model, 4, ring_length) if ring_length else model.pool(4)
    reference, history = Oracle(state.pool if ring_length else state), f64(conv_state)
    slots, norm_weight = ints(2, -1), model.normal(model.V)
    for _ in range(steps):
        (qkv, a, b, *gates), z = (
            model.tokens(2),
            model.normal(2, model.HV, model.V, dtype=model.dtype),
        )
        inputs = qkv, z, a, b, weight, *gates, norm_weight
        out, conv_state, state = jaxgdn.fused_decode(
            *inputs, conv_state, state, slots, bias, backend=backend
        )
        mixed, history = conv_sequences(qkv, weight, history, bias, slots, range(3))
        want = oracle.gated_norm(
            reference.decode((mixed, a, b, *gates), slots), z[:, None], norm_weight
        )
        assert_close(out, want, max(ROUNDING[model.dtype], ROUNDING[model.state]))
    assert_same_bits(conv_state, history)
    assert_close(true_pool(state) if ring_length else state, reference.pool, ROUNDING[model.state])


@every_backend
@pytest.mark.parametrize(
    ("model", "ring_length"),
    [(Model(K=128, V=128, dtype="bfloat16"), None), (Model(HV=3, kda=True), 2)],
    ids=str,
)
def test_fused_decode(model, ring_length, backend):
    check_fused(model.fresh(), ring_length, 3, backend)


@compiled_backends
@pytest.mark.parametrize(
    ("model", "ring_length"),
    [
        (Model(H=4, HV=16, K=128, V=128, state="bfloat16"), 16),
        (Model(K=256, V=256, kda=True), None),
    ],
    ids=str,
)
def test_fused_decode_at_larger_sizes(model, ring_length, backend):
    check_fused(model.fresh(), ring_length, 18, backend)


@compiled_backends
def test_a_deep_tree_of_drafts(backend):
    count, rng = 40, np.random.default_rng(0)
    x, weight, state, bias = conv_inputs(count)
    parents = np.maximum(np.arange(count) - rng.integers(1, 5, count), -1).astype(np.int32)
    held = weight, state, np.zeros((4, count, 130), np.float32), ints(2), ints(0, count), bias
    out, _ = jaxgdn.conv_verify(x, *held, parents=parents[None], backend=backend)
    histories = {-1: state[2]}
    for t in range(count):
        want, histories[t] = oracle.conv(histories[parents[t]], x[t : t + 1], weight, bias)
        assert_close(out[t], want[0])


@needs_mosaic
@pytest.mark.parametrize("name", ["xla", "mosaic"])
def test_the_program_for_a_tree_grows_no_faster_than_its_drafts(name):
    def size(count):
        x, weight, state, _ = conv_inputs(count)
        args = x, weight, state, np.zeros((4, count, 130), np.float32), ints(2), ints(0, count)
        tree = np.zeros((1, count), np.int32)
        program = jax.make_jaxpr(lambda *x: jaxgdn.conv_verify(*x, parents=tree, backend=name))(
            *args
        )
        return str(program).count("\n")

    assert size(32) < 4.5 * size(8)


def test_one_tap_is_refused_even_with_a_wider_state():
    x, weight, state, _ = conv_inputs(2)
    with pytest.raises(ValueError, match="`weight` must have W >= 2 taps"):
        jaxgdn.conv_prefill(x, weight[:, :1], state, ints(0), ints(0, 2))
