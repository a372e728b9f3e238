"""The conv as SGLang and vLLM call it, on every layout of its state."""

import numpy as np
import oracle
import pytest

pytest.importorskip("torch")

import torch
from helpers import (
    ROUNDING,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    compiled_backends,
    conv_inputs,
    conv_sequences,
    every_backend,
    ints,
    offsets,
)
from oracle import f64
from torch_helpers import capture, on_backend, tensors

import jaxgdn
import jaxgdn.torch as gdn
from jaxgdn._core import debug

C, BF16 = 136, ROUNDING["bfloat16"]
#: A buffer for 4 slots of `c` channels and `n` columns, and the state as a view of it.
LAYOUTS = {
    "dense": lambda c, n: ((4, c, n), lambda x: x),
    "transposed": lambda c, n: ((4, n, c), lambda x: x.mT),
    "channel slice": lambda c, n: ((4, n, 3 * c), lambda x: x[..., c : 2 * c].mT),
    "first columns": lambda c, n: ((4, c, n + 3), lambda x: x[..., :n]),
    "odd slice": lambda c, n: ((4, n + 2, c + 3), lambda x: x[:, 1 : n + 1, 1 : c + 1].mT),
    "paged": lambda c, n: ((4, 3, n, c), lambda x: x[:, 1].mT),
}


def laid_out(layout, values, backend):
    """`values` as such a view, and a check that nothing around it has changed."""
    shape, view = LAYOUTS[layout](*values.shape[1:])
    [values] = tensors(backend, values)
    buffer = values.new_full(shape, 7)

    def is_intact():
        rest = buffer.clone()
        view(rest).fill_(7)
        return (rest == 7).all()

    return view(buffer).copy_(values), is_intact


def once(function, backend, *written):
    """On the GPU through a CUDA graph, from the values that `written` have now."""
    if backend != "mosaic":
        return function()
    before = [x.cpu() for x in written]
    graph, result = capture(function)
    for x, old in zip(written, before, strict=True):
        x.copy_(old)
    graph.replay()
    return result


def wide(state, columns):
    return Model(seed=1).normal(*state.shape[:2], columns, dtype=state.dtype)


@compiled_backends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_operation_takes_every_layout(layout, backend):
    model = Model(H=1, HV=1, dtype="bfloat16")
    x, _, state, bias = conv_inputs(12, model.width, dtype="bfloat16")
    weight, want = model.normal(model.width, 4), f64(wide(state, 5))
    state, is_intact = laid_out(layout, wide(state, 5), backend)
    tx, tweight, tbias, slots, cu = tensors(
        backend, x, weight, bias, ints(3, -1, 0), ints(0, 7, 8, 10)
    )

    def check(out, x, cu):
        expected, want[..., :3] = conv_sequences(x, weight, want[..., :3], bias, [3, -1, 0], cu)
        assert_same_bits(f64(state), want)
        return expected if out is None else assert_close(out, expected, BF16)

    options = {"has_initial_state": cu[1:] > 0, "backend": backend}
    out = gdn.causal_conv1d_fn(tx.T, tweight, tbias, state, cu, None, slots, **options)
    check(out.T, x, [0, 7, 8, 10])
    out = gdn.causal_conv1d_update(
        tx[:3], state, tweight, tbias, True, None, slots, backend=backend
    )
    check(out, x[:3], range(4))

    _, a, b, *gates = model.tokens(3)
    z, norm_weight, pool = model.normal(3, 1, 64), model.normal(64), model.pool(4)
    given = tensors(backend, x[3:6], z, a, b, weight, *gates, norm_weight)
    out, *_ = gdn.fused_decode(
        *given, state, *tensors(backend, pool), slots, tbias, backend=backend
    )
    mixed = oracle.Oracle(pool).decode((check(None, x[3:6], range(4)), a, b, *gates), [3, -1, 0])
    assert_close(out, oracle.gated_norm(mixed, z[:, None], norm_weight), BF16)

    cache = gdn.ReplayCache.create(*tensors(backend, pool), num_key_heads=1)
    cache.cursors[..., 1], held = 2, (state[..., :3], tx.new_zeros(4, 2, model.width))
    cu = torch.arange(0, 8, 2, device=tx.device)
    out, _ = gdn.conv_verify(tx[6:], tweight, *held, slots, cu, tbias, backend=backend)
    gdn.conv_commit(*held, cache, slots, cu.diff(), backend=backend)
    check(out, x[6:], range(0, 8, 2))
    assert is_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_slots_may_lie_past_32_bit_offsets(transposed):
    x, weight, state, _ = conv_inputs(8, C, dtype="bfloat16")
    pages = torch.empty(4, 2**30, dtype=torch.bfloat16, device="cuda")[:, 64:][:, : 3 * C]
    held = pages.view(4, 3, C).mT if transposed else pages.view(4, C, 3)
    tx, tweight, slots, cu = tensors("mosaic", x, weight, ints(3, 2), offsets(4, 4))
    held.copy_(*tensors("mosaic", state))
    options = {"activation": True, "backend": "mosaic"}
    gdn.causal_conv1d_fn(tx.T, tweight, None, held, cu, None, slots, slots > 0, **options)
    state = conv_sequences(x, weight, state, None, [3, 2], [0, 4, 8])[1]
    out = gdn.causal_conv1d_update(tx[:2], held, tweight, conv_state_indices=slots, **options)
    want, state = conv_sequences(x[:2], weight, state, None, [3, 2], range(3))
    assert_close(out, want, BF16)
    assert_same_bits(f64(held), state)


@compiled_backends
def test_prefill_has_no_history_unless_told(backend):
    check_prefill(0, None, backend)


@every_backend
def test_prefill_splits_its_output_and_takes_spare_rows(backend):
    check_prefill(68, [True, False, True, True], backend)


def check_prefill(split, resumes, backend):
    x, weight, state, bias = conv_inputs(45, C, dtype="bfloat16")
    cu, slots = offsets(2, 39, 1), ints(1, 2, 0, 3, 3)
    tx, tweight, tstate, *rest = tensors(backend, x, weight, state, bias, cu, slots, resumes)
    held = tweight, rest[0], tstate, rest[1], None, *rest[2:]
    options = {"block_table": rest[1], "output_split_size": split, "null_block_id": 0}
    out = once(
        lambda: gdn.causal_conv1d_fn(tx.T, *held, **options, backend=backend), backend, tstate
    )
    want, state = conv_sequences(x, weight, state, bias, [1, 2, -1], cu, [not resumes, 1, 0])
    assert_close(out, want.reshape(45, 2, 68).swapaxes(0, 1) if split else want.T, BF16)
    assert out.is_contiguous() or not split
    assert_same_bits(f64(tstate) + 0.0, state + 0.0)


def links_of(parents):
    """Each draft's first child and its next sibling."""
    children, siblings = np.full((2, len(parents)), -1, np.int32)
    for draft in reversed(range(1, len(parents))):
        siblings[draft], children[parents[draft]] = children[parents[draft]], draft
    return children, siblings


def windows_for(form, like, drafts, held):
    if form == "overlapping":
        buffer = like.new_full((5, like.shape[1], drafts + held - 1), 7)
        return buffer.unfold(2, held, 1).transpose(1, 2)
    buffer = like.new_full((5, drafts + 1, held, like.shape[1]), 7)
    return buffer.mT if form == "transposed" else buffer.mT.contiguous()


def check_sglangs_drafts(form, layout, parents, width, backend, links_as=np.int32, channels=C):
    drafts, tree = len(parents), parents != [0, *range(len(parents) - 1)]
    x, weight, state, bias = conv_inputs(3 * drafts, channels, width, "bfloat16")
    x, slots, scratch = x.reshape(3, drafts, -1), ints(2, -1, 0), ints(4, 0, 1, 2, 3)
    x[1], (tstate, is_intact) = np.nan, laid_out(layout, state, backend)
    tx, tweight, tbias, *indices = tensors(backend, x, weight, bias, slots, scratch)
    windows = windows_for(form, tstate, drafts, width - 1)
    links = [np.tile(y, (3, 1)).astype(links_as) for y in (*links_of(parents), [9] * drafts)]
    links = tensors(backend, *links) if tree else []
    given = tstate, tweight, tbias, "silu", None, indices[0], None, windows, indices[1], *links
    out = once(lambda: gdn.causal_conv1d_update(tx.mT, *given, backend=backend), backend, tstate)

    want, kept, state = np.zeros(x.shape), np.full(windows.shape, 7.0), f64(state)
    for n in (0, 2):
        for t, parent in enumerate(parents):
            history = kept[scratch[n], parent] if t else state[slots[n]]
            [want[n, t]], kept[scratch[n], t] = oracle.conv(history, x[n, t : t + 1], weight, bias)
        state[slots[n]] = oracle.conv(state[slots[n]], x[n], weight)[1]
    assert out.mT.is_contiguous()
    assert_close(out.mT, want, BF16)
    assert_same_bits((f64(windows), f64(tstate)), (kept, state))
    assert is_intact() and (not tree or links[2].tolist() == [parents] * 3)


@every_backend
@pytest.mark.parametrize(
    ("form", "layout", "parents"),
    [
        ("overlapping", "dense", [0, 0, 1, 2]),
        ("dense", "dense", [0, 0, 0, 1, 0, 3]),
    ],
)
def test_sglangs_drafts(form, layout, parents, backend):
    check_sglangs_drafts(form, layout, parents, 4, backend)


@compiled_backends
def test_fewer_drafts_than_taps_in_kdas_layout(backend):
    check_sglangs_drafts("transposed", "transposed", [0, 0], 4, backend)


@compiled_backends
def test_a_deep_tree_with_int64_links(backend):
    parents = np.maximum(np.arange(40) - np.random.default_rng(0).integers(1, 5, 40), 0).tolist()
    check_sglangs_drafts("transposed", "odd slice", parents, 3, backend, np.int64)


@backends("mosaic")
@pytest.mark.parametrize(
    ("form", "parents", "width", "channels"),
    [
        ("overlapping", [0, 0, 1], 3, 1030),
        ("dense", [0, 0], 2, 7),
        ("dense", [0, 0, 0, 2], 4, 8192),
    ],
)
def test_sglangs_drafts_at_other_sizes(form, parents, width, channels, backend):
    check_sglangs_drafts(form, "first columns", parents, width, backend, channels=channels)


def rolled(x, weight, state, slots, cu, accepted):
    out, state = np.zeros(x.shape), f64(state)
    for slot, start, end, count in zip(slots, cu, cu[1:], accepted, strict=False):
        if slot >= 0 and end > start:
            history = state[slot, :, count - 1 : count + 2].copy()
            out[start:end] = oracle.conv(history, x[start:end], weight)[0]
            state[slot, :, : 2 + end - start] = np.c_[history[:, 1:], f64(x[start:end]).T]
    return out, state


@every_backend
@pytest.mark.parametrize(("layout", "in_place"), [("paged", True), ("dense", False)])
def test_vllms_drafts(layout, in_place, backend):
    x, weight, state, _ = conv_inputs(10, C, dtype="bfloat16")
    state, slots, cu = wide(state, 6), ints(2, 0, 1, 3), offsets(4, 1, 2, 0)
    tstate, is_intact = laid_out(layout, state, backend)
    tx, tweight, *rest = tensors(backend, x, weight, slots, cu, ints(4, 99, 4, 2))
    options = dict(zip(["query_start_loc", "num_accepted_tokens"], rest[1:], strict=True))
    options |= {"max_query_len": 4, "null_block_id": 0, "out": tx if in_place else None}
    given = tx, tstate, tweight, None, "silu", None, rest[0]
    out = once(
        lambda: gdn.causal_conv1d_update(*given, **options, backend=backend), backend, tx, tstate
    )
    want, state = rolled(x, weight, state, [2, -1, 1, 3], cu, [4, 1, 4, 2])
    assert (out is tx) == in_place and is_intact()
    assert_close(out, want, BF16)
    assert_same_bits(f64(tstate), state)


@compiled_backends
def test_sglangs_accepted_counts_are_vllms(backend):
    x, weight, state, _ = conv_inputs(6, C)
    state, slots, accepted = wide(state, 6), ints(3, 1), ints(1, 3)
    tx, tstate, tweight, *rest = tensors(backend, x, state, weight, slots, accepted)
    given = tx.view(2, 3, C).mT, tstate, tweight, None, True, None, *rest
    out = gdn.causal_conv1d_update(*given, backend=backend)
    want, state = rolled(x, weight, state, slots, [0, 3, 6], accepted)
    assert_close(out.mT.flatten(0, 1), want)
    assert_same_bits(f64(tstate), state)


@every_backend
@pytest.mark.parametrize("packed", [False, True], ids=["sglang", "vllm"])
def test_a_count_that_the_state_cannot_hold_is_heard(packed, backend, monkeypatch):
    x, weight, state, _ = conv_inputs(6, C)
    state, slots, cu = wide(state, 4), ints(3, 1, 0), offsets(2, 2, 2)
    tx, tstate, tweight, *rest = tensors(backend, x, state, weight, slots, ints(3, 2, 0), cu)
    given = tx if packed else tx.view(3, 2, C).mT, tstate, tweight, None, True, None, *rest[:2]
    options = {"query_start_loc": rest[2], "max_query_len": 2} if packed else {}
    with jaxgdn.debug(), pytest.raises(ValueError, match="is 3 in row 0, which is not from 1 to 2"):
        gdn.causal_conv1d_update(*given, **options, backend=backend)
    assert_same_bits(f64(tstate), f64(state))

    monkeypatch.setattr(debug, "report", lambda *_: None)  # As for tensors on a GPU.
    out = gdn.causal_conv1d_update(*given, **options, backend=backend)
    out = (out if packed else out.mT).reshape(3, 2, C)
    assert out[[0, 2]].isnan().all() and tstate[[3, 0], :, :2].isnan().all()
    want, state = rolled(x, weight, state, [-1, 1, -1], cu, [2] * 3)
    assert_close(out[1], want[2:4])
    assert_same_bits(f64(tstate[1:3]), state[1:3])


@compiled_backends
@pytest.mark.parametrize("cu", [None, [0, 2, 3]])
def test_out_receives_the_result(cu, backend):
    x, weight, state, _ = conv_inputs(3, C)
    tx, tstate, tweight, tcu = tensors(backend, np.c_[x, x], state, weight, cu)
    options = {"out": tx[:, :C], "query_start_loc": tcu, "backend": backend}
    assert gdn.causal_conv1d_update(tx[:, :C], tstate, tweight, **options) is options["out"]
    cu = cu or range(4)
    want, state = conv_sequences(x, weight, state, None, range(len(cu) - 1), cu, silu=False)
    assert_close(tx, np.c_[want, x])
    assert_close(tstate, state)


def speculation(device, backend="auto", split=4):
    """One call of each form, and the tensors that it takes."""
    torch.manual_seed(0)
    shapes = (2, 3, 8), (4, 6, 8), (8, 4), (3, 8, 5), (3, 3, 8, 3)
    floats = [torch.randn(shape).to(device) for shape in shapes]
    indices = [2, 1], [0, 3, 6], *([row] * 2 for row in ([1, -1, -1], [-1, 2, -1], [9] * 3))
    floats[3] = floats[3].unfold(2, 3, 1).transpose(1, 2)

    def calls(x, state, weight, overlapping, dense, slots, cu, *links):
        held, packed = (state.mT, weight, None, True, None, slots), x.flatten(0, 1)

        def update(x, *more, **options):
            return gdn.causal_conv1d_update(x, *held, *more, **options, backend=backend)

        rolling = {"query_start_loc": cu, "max_query_len": 3, "num_accepted_tokens": slots}
        prompts = weight, None, state.mT, cu, None, slots, slots > 1
        return (
            update(x.mT, None, overlapping, slots),
            update(x.mT, None, dense, slots, *links),
            gdn.causal_conv1d_fn(packed.T, *prompts, output_split_size=split, backend=backend),
            update(packed, **rolling, out=packed),
        )

    return calls, [*floats, *(torch.tensor(x, dtype=torch.int32, device=device) for x in indices)]


@compiled_backends
def test_the_engines_forms_compile(backend):
    compiler, split = ("aot_eager", 0) if backend == "xla" else ("inductor", 4)
    (calls, eager), (_, traced) = (speculation(on_backend(backend), backend, split) for _ in "ab")
    got = torch.compile(calls, fullgraph=True, backend=compiler)(*traced)
    torch.testing.assert_close([*got, *traced], [*calls(*eager), *eager], rtol=0, atol=0)


def test_the_engines_forms_take_meta_tensors():
    calls, given = speculation("meta")
    assert [x.shape for x in calls(*given)] == [(2, 8, 3), (2, 8, 3), (2, 6, 4), (6, 8)]


def test_wrong_arguments_are_named_and_change_nothing():
    _, (x, state, weight, overlapping, dense, slots, cu, *links) = speculation("cpu")
    names = "retrieve_next_token", "retrieve_next_sibling", "retrieve_parent_token"
    tree, before = dict(zip(names, links, strict=True)), state.clone()
    packed = {"x": x.flatten(0, 1), "query_start_loc": cu, "num_accepted_tokens": slots}
    for message, changes in {
        "`conv_state` must have shape": {"conv_state": state.mT[..., :2]},
        "`conv_state` must have 5": {"conv_state": state.mT[..., :4], "num_accept_tokens": slots},
        "`conv_state` must have 7": packed | {"max_query_len": 5},
        "`max_query_len`": packed,
        "`query_start_loc` goes": packed | tree,
        "give one": {"num_accept_tokens": slots, "num_accepted_tokens": slots},
        "`intermediate_conv_window` must have 3": {"intermediate_conv_window": dense[:, :2]},
        "overlap": tree | {"intermediate_conv_window": overlapping},
        "together": {names[0]: links[0]},
        "`retrieve_parent_token`": tree | {names[2]: links[2][:, :2]},
        "`out` must have the shape": {"out": x},
        "`out` must have shape": {"x": x[:, 0], "out": x[0]},
    }.items():
        arguments = {"x": x.mT, "conv_state": state.mT, "weight": weight} | changes
        with pytest.raises(ValueError, match=message):
            gdn.causal_conv1d_update(**arguments, conv_state_indices=slots)
    with pytest.raises(ValueError, match="`output_split_size`"):
        gdn.causal_conv1d_fn(x[0].T, weight, None, state.mT, cu, output_split_size=3)
    with pytest.raises(ValueError, match="pass the first W - 1 columns"):
        gdn.conv_verify(x[0], weight, state.mT, state, slots, cu)
    assert torch.equal(state, before)
