"""No torch function drops a gradient: if it has none, a backward pass that reaches it raises."""

import inspect
import types

import pytest
from helpers import compiled_backends

torch = pytest.importorskip("torch")

from torch_helpers import on_backend  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

SIZE = 64


def operands(backend):
    """One token of one head. Its `row` is all that needs a gradient."""
    device = on_backend(backend)

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=device)

    leaf, one = ones(1, 3 * SIZE, dtype=torch.bfloat16).requires_grad_(), ones(1, dtype=torch.int32)
    row, pool, gate = leaf * 0.1, ones(2, 1, SIZE, SIZE), ones(1, 1)
    q, k, v = row.view(1, 1, 3, SIZE).split(1, dim=2)
    x = types.SimpleNamespace(leaf=leaf, row=row, q=q, one=one, pool=pool, ones=ones)
    x.tokens, x.cu = (row, gate, gate, ones(1), ones(1)), torch.cat([0 * one, one])
    x.cache, x.ready = (
        gdn.ReplayCache.create(pool, num_key_heads=1),
        (q, k, v, -gate[None], gate[None]),
    )
    x.taps, x.window = ones(3 * SIZE, 4, dtype=row.dtype), ones(2, 3 * SIZE, 3, dtype=row.dtype)
    x.out, x.ring = ones(1, 1, 1, SIZE, dtype=row.dtype), (x.cache.deltas, x.cache.keys)
    return x


def packed(x, kda=False):
    gates = (x.ones(1, SIZE), x.tokens[2], x.ones(1), x.ones(SIZE)) if kda else x.tokens[1:]
    return x.row, *gates, 1.0, x.pool


def replayed(x):
    return *packed(x), *x.ring, x.cache.log_decays, x.out, x.one, x.one


ARGUMENTS = {
    "decode": lambda x: (*x.tokens, x.pool, x.one),
    "replay_decode": lambda x: (*x.tokens, x.cache, x.one),
    "verify": lambda x: (*x.tokens, x.cache, x.one, x.cu, {"max_draft": 1}),
    "prefill": lambda x: (*x.tokens, x.pool, x.one, x.cu),
    "fused_decode": lambda x: (
        *(x.row, x.q[0], *x.tokens[1:3], x.taps, *x.tokens[3:]),
        *(x.ones(SIZE), x.window, x.pool, x.one),
    ),
    "conv_decode": lambda x: (x.row, x.taps, x.window, x.one),
    "conv_prefill": lambda x: (x.row, x.taps, x.window, x.one, x.cu),
    "conv_verify": lambda x: (x.row, x.taps, x.window, x.window.mT.contiguous(), x.one, x.cu),
    "causal_conv1d_fn": lambda x: (x.row.T, x.taps, None, x.window, x.cu),
    "causal_conv1d_update": lambda x: (x.row, x.window[:1], x.taps),
    "chunk_gated_delta_rule": lambda x: (
        *x.ready,
        {"cu_seqlens": x.cu, "out": x.out, "output_indices": 0 * x.one},
    ),
    "chunk_kda": lambda x: (*x.ready[:3], -x.ones(1, 1, 1, SIZE), x.ready[4]),
    "fla_chunk_gated_delta_rule": lambda x: (
        *x.ready,
        {"output_final_state": True, "return_intermediate_states": True},
    ),
    "fused_recurrent_gated_delta_rule_packed_decode": lambda x: (*packed(x), x.out, x.one),
    "fused_recurrent_kda_packed_decode": lambda x: (*packed(x, kda=True), x.out, x.one),
    "fused_recurrent_gdn_replayssm_decode": replayed,
    "fused_recurrent_linear_replayssm_decode": replayed,
    "fused_sigmoid_gating_delta_rule_update": lambda x: (
        *(x.ones(1), x.tokens[1], x.ones(1), 1.0, 20.0),
        *(*x.ready[:3], x.tokens[2], x.pool, x.one),
    ),
    "fused_gdn_gating": lambda x: (x.ones(3 * SIZE), x.row, x.row, x.ones(3 * SIZE)),
    "topk_gating": lambda x: (x.row, 2),
    "route": lambda x: (x.row, 2),
    "fused_topk": lambda x: (x.row, x.row, 2, True),
    "biased_grouped_topk": lambda x: (x.row, x.row, x.ones(3 * SIZE), 2, True, 4, 2),
    "moe_permute": lambda x: (x.row, x.one[None], 2),
    "moe_unpermute": lambda x: (x.row, 0 * x.one, x.one[None], x.ones(1, 1)),
}
#: These take a state or indices, and no other floats.
OF_STATES = {"commit", "conv_commit", "flush", "read_states", "moe_permute_prepare"}
#: See test_training.py.
DIFFERENTIABLE = {"gated_delta_rule", "gated_rms_norm", "rms_norm_gated"}


def call(name, x, backend):
    *args, last = ARGUMENTS[name](x)
    args, options = (args, last) if isinstance(last, dict) else ([*args, last], {})
    results = getattr(gdn, name)(*args, **options, backend=backend)
    results = results if isinstance(results, tuple) else [results]
    return [y for y in results if isinstance(y, torch.Tensor) and y.is_floating_point()]


def assert_refused(result, x):
    """In a residual block, where a dropped gradient would go unnoticed."""
    with pytest.raises(RuntimeError, match=r"has no gradients\. Only `gated_delta_rule`"):
        (x.row.sum() + result.sum()).backward(retain_graph=True)


def test_every_function_with_a_backend_is_listed():
    functions = {name: f for name in gdn.__all__ if inspect.isroutine(f := getattr(gdn, name))}
    names = {name for name, f in functions.items() if "backend" in inspect.signature(f).parameters}
    assert names == {*ARGUMENTS, *OF_STATES, *DIFFERENTIABLE, "patch_transformers", "warm_up"}


@compiled_backends
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_backward_pass_raises(name, backend):
    x = operands(backend)
    results = call(name, x, backend)
    with torch.no_grad():
        plain = call(name, operands(backend), backend)
    assert results and not any(y.requires_grad for y in plain)
    for result, want in zip(results, plain, strict=True):
        assert torch.equal(result, want)
        assert_refused(result, x)


@compiled_backends
@pytest.mark.parametrize("checkpoint_dtype", [None, "int8"])
def test_a_state_carries_the_refusal_to_later_calls(checkpoint_dtype, backend):
    x, options = operands(backend), {"backend": backend}
    cache = gdn.ReplayCache.create(x.pool, num_key_heads=1, checkpoint_dtype=checkpoint_dtype)
    gdn.verify(*x.tokens, cache, x.one, x.cu, max_draft=1, **options)
    gdn.flush(gdn.commit(cache, x.one, x.one, **options), x.one, **options)
    gdn.reset(gdn.copy_slots(cache, x.one, 0 * x.one), x.one)
    assert_refused(gdn.read_states(cache, 0 * x.one, **options), x)
    assert_refused(gdn.replay_decode(x.row.detach(), *x.tokens[1:], cache, x.one, **options)[0], x)


def test_a_saved_state_that_a_call_changed_is_noticed():
    x = operands("xla")
    loss = (x.pool * x.row[0, :SIZE]).sum()
    gdn.decode(x.row.detach(), *x.tokens[1:], x.pool, x.one)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_wrapped_function():
    x = operands("xla")
    assert_refused(gdn.wrap(lambda y: 2 * y)(x.row), x)


def test_under_torch_compile_the_forward_pass_still_runs():
    x = operands("xla")
    step = torch.compile(gdn.decode, fullgraph=True, backend="aot_eager")
    out, _ = step(*x.tokens, x.pool, x.one)
    assert torch.equal(out, call("decode", operands("xla"), "xla")[0])
    assert_refused(out, x)


def test_forward_mode_raises():
    logits = torch.ones(1, 4)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradients"):
        gdn.topk_gating(torch.autograd.forward_ad.make_dual(logits, logits), 2)
