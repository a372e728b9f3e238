"""The rest of jaxgdn.torch. "xla" runs on CPU tensors; "mosaic" is launched directly."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    ROUNDING,
    TOLERANCE,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    compiled_backends,
    conv_inputs,
    conv_sequences,
    ints,
    offsets,
    qwen,
    separate,
)
from oracle import Oracle, f64

torch = pytest.importorskip("torch")

from torch_helpers import capture, on_backend, tensors, within  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402
from interop import plugin  # noqa: E402
from jaxgdn.torch._runtime.compile import compiled  # noqa: E402


def run(function, backend):
    """On the GPU through a CUDA graph, which proves that nothing waits for the host."""
    if backend == "xla":
        return function()
    graph, result = capture(function)
    graph.replay()
    return result


@compiled_backends
def test_one_cache_through_every_operation(backend):
    model, on = qwen(), lambda *x: tensors(backend, *x)
    dispatcher = gdn.Dispatcher(backend, backend, backend)
    cache = gdn.ReplayCache.create(*on(model.pool(3)), num_key_heads=1, ring_length=4)
    reference, slots = Oracle(cache.pool), ints(2, -1)

    tokens = model.tokens(2)
    out, _ = dispatcher.replay_decode(*on(*tokens), cache, *on(slots))
    assert_close(out, reference.decode(tokens, slots), TOLERANCE)
    tokens, cu = model.tokens(75), offsets(70, 3)
    out, _ = dispatcher.prefill(*on(*tokens), cache, *on(slots, cu))
    assert_close(out, reference.prefill(tokens, slots, cu), TOLERANCE)
    tokens, cu = model.tokens(4), offsets(3, 1)
    out, _ = dispatcher.verify(*on(*tokens), cache, *on(slots, cu), max_draft=3)
    assert_close(out, reference.verify(tokens, slots, cu), TOLERANCE)
    dispatcher.commit(cache, *on(slots, ints(2, 1)))
    reference.commit(slots, [2, 1])

    gdn.copy_slots(cache, *on(ints(-1, 2), ints(0, 1)))
    gdn.reset(gdn.reset(cache, *on(slots)), *on(ints(-1)))
    reference.pool[1:] = reference.pool[2], 0 * reference.pool[2]
    assert dispatcher.flush(cache, *on(ints(0, 1, 2))) is cache
    assert_close(cache.pool, reference.pool, TOLERANCE)


@backends("mosaic")
def test_one_graph_serves_every_split_of_a_tier(backend):
    model, slots, drafts, tier = Model(), ints(0, 1, 2), 4, 8
    cache = gdn.ReplayCache.create(*tensors(backend, model.pool(3)), num_key_heads=1, ring_length=6)
    lengths = gdn.build_capture_verify_lens(num_tokens=tier, num_slots=3, num_draft_tokens=drafts)
    *inputs, rows, lens, accepted = tensors(
        backend, *model.tokens(tier), slots, ints(*lengths), 0 * slots
    )
    reference = Oracle(cache.pool)

    def one_round():
        layout = gdn.RaggedVerifyLayout.from_verify_lens_device(
            verify_lens=lens, graph_num_tokens=tier
        )
        plan = gdn.plan_verify("compact", layout, num_draft_tokens=drafts)
        out, _ = gdn.verify(
            *inputs, cache, rows, plan.cu_seqlens, max_draft=drafts, backend=backend
        )
        gdn.commit(cache, rows, torch.minimum(accepted, plan.max_accepted), backend=backend)
        return out

    graph, out = capture(one_round)
    for lengths in ([4, 3, 1], [1, 1, 1], [2, 2, 4], [4, 4, 0]):
        tokens = model.tokens(tier)
        for held, new in zip(
            [*inputs, lens, accepted],
            tensors(backend, *tokens, ints(*lengths), ints(3, 3, 3)),
            strict=True,
        ):
            held.copy_(new)
        graph.replay()
        assert_close(out, reference.verify(tokens, slots, offsets(*lengths)))
        reference.commit(slots, np.minimum(lengths, 3))
    assert_close(gdn.flush(cache, rows).pool, reference.pool)


def chunk_arguments(model, count, backend):
    tokens = model.tokens(count)
    return [x[None] for x in tensors(backend, *separate(model, tokens))], tokens


@backends("xla", "mosaic", "mosaic-split")
@pytest.mark.parametrize("lengths", [(130, 0, 64), (256,)])
def test_sglangs_prefill_on_a_strided_pool(lengths, backend):
    model, cu, slots = qwen(H=2, HV=4), offsets(*lengths), ints(2, 1, 0)[: len(lengths)]
    inputs, tokens = chunk_arguments(model, sum(lengths), backend)
    inputs[0] = within(inputs[0][0], gap=64, lead=8)[0][None]
    start, *indices = tensors(backend, model.pool(3), slots, cu)
    (pool, buffer), reference = within(start, gap=256), Oracle(start)

    def call():
        return gdn.chunk_gated_delta_rule(
            *inputs, None, pool.copy_(start), *indices, False, True, backend=backend
        )

    out, nothing, h = run(call, backend)
    assert nothing is None and (buffer == 7).sum() == 3 * 256
    assert_close(out[0], reference.prefill(tokens, slots, cu), TOLERANCE)
    assert_close(pool, reference.pool, TOLERANCE)
    reference = Oracle(start)
    reference.prefill(tokens, [2], [0, 128])
    assert (
        h.shape == (1, (sum(lengths) + 63 * len(lengths)) // 64, 4, 128, 128) and not h[0, 4:].any()
    )
    assert_close(h[0, [0, 2]], [f64(start[2]), reference.pool[2]], TOLERANCE)


@backends("mosaic")
@pytest.mark.parametrize(
    ("model", "lead"),
    [(qwen(H=20, HV=20, kda=True), 0), (qwen(kda=True), 3), (qwen(H=30, HV=30, K=96, V=192), 1)],
    ids=str,
)
def test_prefill_of_every_family_on_views(model, lead, backend):
    """With a `lead`, the gates lie off a 16-byte boundary."""
    cu, slots = offsets(40, 300, 0, 65), ints(2, 1, 3, 0)
    tokens = model.tokens(cu[-1])
    qkv, a, b, *rest = tensors(backend, *tokens, model.pool(4), slots, cu)
    views = [within(x, gap=8, lead=shift)[0] for x, shift in ((qkv, 8), (a, lead), (b, lead))]
    *weights, start, rows, bounds = rest
    (pool, buffer), reference = within(start, gap=256), Oracle(start)
    out, _ = run(
        lambda: gdn.prefill(*views, *weights, pool.copy_(start), rows, bounds, backend=backend),
        backend,
    )
    assert_close(out, reference.prefill(tokens, slots, cu), TOLERANCE)
    assert_close(pool, reference.pool, TOLERANCE)
    assert (buffer == 7).sum() == 4 * 256


@backends("mosaic")
def test_prompt_lengths_share_a_compiled_kernel(backend):
    model, before = qwen(HV=3), compiled.cache_info().misses
    for count in (3, 311, 1450):
        tokens, pool = model.tokens(count), model.pool(1)
        x = tensors(backend, *tokens, pool, ints(0), ints(0, count))
        assert_close(
            gdn.prefill(*x, backend=backend)[0],
            Oracle(pool).prefill(tokens, [0], [0, count]),
            TOLERANCE,
        )
    assert compiled.cache_info().misses - before == 1


@pytest.mark.parametrize(
    ("change", "error", "phrase"),
    [
        (lambda x: {"k": x["k"].half()}, AssertionError, "one dtype"),
        (lambda x: {n: x[n].float() for n in "qkv"}, AssertionError, "does not support float32"),
        (lambda x: {"beta": x["beta"][0]}, AssertionError, "beta must be of shape"),
        (lambda x: {"k": x["k"].repeat(1, 1, 1, 5)}, AssertionError, "larger than 256"),
        (lambda x: {"head_first": True}, DeprecationWarning, "head_first is deprecated"),
        (
            lambda x: {n: torch.cat([x[n]] * 2) for n in ("q", "k", "v", "g", "beta")},
            ValueError,
            "expected to be 1",
        ),
        (lambda x: {"cu_seqlens": torch.tensor([0, 2, 4])}, ValueError, "number of initial states"),
    ],
)
def test_sglangs_prefill_errors(change, error, phrase):
    model = Model(dtype="bfloat16")
    x = dict(zip(("q", "k", "v", "g", "beta"), chunk_arguments(model, 4, "xla")[0], strict=True))
    names = "initial_state", "initial_state_indices", "cu_seqlens"
    x |= zip(names, tensors("xla", model.pool(1), ints(0), ints(0, 4)), strict=True)
    with pytest.raises(error, match=phrase):
        gdn.chunk_gated_delta_rule(**x | change(x))


@compiled_backends
def test_flas_prefill(backend):
    model = qwen() if backend == "mosaic" else Model(K=8, V=16, dtype="bfloat16")
    (inputs, tokens), pool = chunk_arguments(model, 140, backend), model.pool(2)
    inputs, [start] = (
        [x[0].unflatten(0, (2, 70)) for x in inputs],
        tensors(backend, pool.swapaxes(2, 3)),
    )
    out, final = gdn.fla_chunk_gated_delta_rule(*inputs, None, start, True, True, backend=backend)
    reference = Oracle(pool)
    assert_close(out.flatten(0, 1), reference.prefill(tokens, [0, 1], [0, 70, 140]), TOLERANCE)
    assert_close(final.mT, reference.pool, TOLERANCE)
    assert_same_bits(start.mT, pool)


@compiled_backends
@pytest.mark.parametrize("count", [0, 3, 1000])
def test_moe_from_logits_and_back(count, backend):
    normal = Model().normal
    logits, hidden = tensors(backend, normal(count, 40), normal(count, 24, dtype="bfloat16"))
    routing = run(lambda: gdn.route(logits, 4, backend=backend), backend)
    weights, ids = gdn.fused_topk(hidden, logits, 4, True, backend=backend)
    assert torch.equal(ids, logits.topk(4).indices.int()) and torch.equal(ids, routing.topk_ids)
    assert_close(weights, logits.topk(4).values.softmax(1))
    starts, src2dst = oracle.sorted_routes(ids.cpu(), 40, False)
    wide = run(
        lambda: gdn.moe_permute_prepare(ids.T.contiguous().T, 40, True, backend=backend), backend
    )
    assert wide[0].dtype == torch.int64
    for got in (wide, routing[2:]):
        assert [x.tolist() for x in got] == [starts.tolist(), src2dst.tolist()]

    def there_and_back(rows=None, out=None):
        rows, places, _ = gdn.moe_permute(hidden, ids, 40, outputs=rows, backend=backend)
        return gdn.moe_unpermute(rows, places, ids, weights, 2.0, out, backend=backend)

    assert_close(run(there_and_back, backend), 2 * hidden, ROUNDING["bfloat16"])
    out = torch.zeros_like(hidden)
    assert there_and_back(hidden.new_empty(4 * count, 24), out) is out
    assert_close(out, 2 * hidden, ROUNDING["bfloat16"])


def test_moe_errors():
    ids = torch.zeros(2, 3, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"topk_ids must be int32, got int64.*to\(torch.int32\)"):
        gdn.moe_permute_prepare(ids.long(), 4)
    with pytest.raises(AssertionError, match="`outputs`"):
        gdn.moe_permute(torch.ones(2, 8), ids, 4, outputs=torch.ones(2, 8))
    with pytest.raises(ValueError, match="Invalid scoring function"):
        gdn.fused_topk(ids, ids.float(), 1, True, scoring_func="tanh")


@compiled_backends
@pytest.mark.parametrize("taps_first", [False, True])
def test_sglangs_conv(taps_first, backend):
    x, weight, state, bias = conv_inputs(12, channels=136)
    slots, cu = ints(3, 1, 0), offsets(7, 1, 2)
    tx, tweight, tstate, tbias, tslots, tcu = tensors(backend, x, weight, state, bias, slots, cu)
    if taps_first:  # As KDA models store it, and with a stride between slots.
        tstate = within(tstate.mT, gap=6)[0].mT
    out = gdn.causal_conv1d_fn(
        tx.T, tweight, tbias, tstate, tcu, None, tslots, tslots != 1, pad_slot_id=0, backend=backend
    )
    want, state = conv_sequences(x, weight, state, bias, [3, 1, -1], cu, slots == 1)
    assert_close(out.T, want)
    out = gdn.causal_conv1d_update(
        tx[:3], tstate, tweight, tbias, "silu", None, tslots, backend=backend
    )
    want, state = conv_sequences(x[:3], weight, state, bias, slots, range(4))
    assert_close(out, want)
    out = gdn.causal_conv1d_update(tx.view(4, 3, -1).mT, tstate, tweight, backend=backend)
    want, state = conv_sequences(x, weight, state, None, range(4), range(0, 13, 3), silu=False)
    assert_close(out.mT.flatten(0, 1), want)
    assert_close(tstate, state)


@compiled_backends
def test_conv_verify_and_commit(backend):
    model, (x, weight, state, bias) = Model(HV=1), conv_inputs(3)
    *held, slots, cu, accepted = tensors(
        backend, x, weight, state, np.zeros((4, 3, 130), np.float32), ints(1), ints(0, 3), ints(2)
    )
    cache = gdn.ReplayCache.create(*tensors(backend, model.pool(4)), num_key_heads=1)
    out, _ = gdn.conv_verify(*held, slots, cu, backend=backend)
    gdn.verify(*tensors(backend, *model.tokens(3)), cache, slots, cu, max_draft=3, backend=backend)
    gdn.conv_commit(*held[2:], cache, slots, accepted, backend=backend)
    assert_close(out, oracle.conv(state[1], x, weight)[0])
    assert_close(held[2], conv_sequences(x, weight, state, bias, [1], [0, 2])[1])


@compiled_backends
def test_sglangs_norm(backend):
    normal, functional = Model().normal, torch.nn.functional
    x, z, weight, bias = tensors(
        backend, normal(3, 7, 128), normal(3, 7, 128), normal(128), normal(128)
    )
    out = run(
        lambda: gdn.rms_norm_gated(
            x=x, weight=weight, bias=None, z=z, is_rms_norm=True, backend=backend
        ),
        backend,
    )
    assert_close(out, oracle.gated_norm(x, z, weight))
    out = gdn.rms_norm_gated(
        x=x, weight=weight, bias=bias, z=z, group_size=32, norm_before_gate=False, backend=backend
    )
    groups = (x * functional.silu(z)).double().unflatten(-1, (4, 32))
    assert_close(out, functional.layer_norm(groups, (32,), eps=1e-6).flatten(2) * weight + bias)
    with pytest.raises(AssertionError, match="`weight`"):
        gdn.rms_norm_gated(x=x, weight=weight[:5], bias=None)


@compiled_backends
def test_operations_that_return_tensors_compile(backend):
    model = Model()
    _, weight, state, _ = conv_inputs(0, model.width)
    (qkv, a, b, *gates), z = model.tokens(2), model.normal(2, 2, 64)
    arrays = qkv, z, a, b, weight, *gates, model.normal(64), state, model.pool(4), ints(3, 0)

    def block(*x):
        out, _, _ = gdn.fused_decode(*x, backend=backend)
        return out, gdn.route(out.flatten(1), 3, backend=backend).src2dst

    eager, traced = tensors(backend, *arrays), tensors(backend, *arrays)
    compiler = "aot_eager" if backend == "xla" else "inductor"
    assert_same_bits(torch.compile(block, fullgraph=True, backend=compiler)(*traced), block(*eager))
    assert_same_bits(traced, eager)
    assert not np.array_equal(f64(eager[-2]), arrays[-2])


@compiled_backends
def test_dlpack(backend):
    base = torch.arange(25.0, device=on_backend(backend))
    for x in (
        base[1:],
        base.view(5, 5).T,
        base.view(25, 1).T,
        base.bfloat16(),
        base.clone().requires_grad_(),
    ):
        assert torch.equal(gdn.to_torch(gdn.to_jax(x)), x)
    assert gdn.to_jax(base).unsafe_buffer_pointer() == base.data_ptr()
    with pytest.raises(ValueError, match="aligned"):
        gdn.to_jax(base[1:], copy=False)
    with pytest.raises(TypeError, match="int64"):
        gdn.to_jax(base.long())
    result = gdn.wrap(jax.jit(lambda pair, n: {"sum": jnp.add(*pair) * n}))((base, base), n=3)
    assert torch.equal(result["sum"], 6 * base)


@backends("mosaic")
def test_an_unknown_plugin_release_warns_and_uses_dlpack(backend, monkeypatch):
    monkeypatch.setattr(plugin, "ABIS", {})
    model = Model(HV=5)
    tokens, pool = model.tokens(1), model.pool(2)
    with pytest.warns(UserWarning, match="DLPack.*ABI"):
        out, new = gdn.decode(*tensors(backend, *tokens, pool, ints(1)), backend=backend)
    reference = Oracle(pool)
    assert_close(out, reference.decode(tokens, [1]))
    assert_close(new, reference.pool)


@pytest.mark.gpu
def test_the_shim_does_not_reserve_the_gpu():
    script = """
import torch, jaxgdn.torch as gdn, jax
gdn.moe_permute_prepare(torch.zeros(4, dtype=torch.int32, device="cuda"), 4)
print(jax.devices()[0].memory_stats()["pool_bytes"])
"""
    environment = {k: v for k, v in os.environ.items() if "PREALLOCATE" not in k}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, check=True
    )
    assert int(result.stdout) < 64 * 2**20
