"""The torch functions that train, under all that autograd and torch.compile do to a function."""

import functools

import gradient_oracle as oracle
import numpy as np
import pytest
from helpers import assert_close, compiled_backends

torch = pytest.importorskip("torch")

from torch.utils import checkpoint  # noqa: E402
from torch_helpers import capture, on_backend, tensors  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::jaxgdn.FallbackWarning")
TOLERANCE = {"xla": 1e-4, "mosaic": 1e-2}


class Case:
    """Inputs of the rule. Neither the rows nor the tokens are a power of two."""

    def __init__(self, backend, B=3, T=70, **changes):
        sizes = {} if backend == "xla" else {"K": 128, "V": 128, "dtype": "bfloat16"}
        self.backend, self.arrays = backend, oracle.random_inputs(B, T, **sizes | changes)
        self.cotangents = oracle.random_cotangents(self.arrays)
        self.d_out, self.d_final = tensors(backend, *self.cotangents)
        self.leaves = [x.requires_grad_() for x in tensors(backend, *self.arrays.values())]

    def rule(self, *leaves, **options):
        named = dict(zip(self.arrays, leaves or self.leaves, strict=True))
        return gdn.gated_delta_rule(**named, **options, backend=self.backend)

    def gradients(self, results):
        """By `backward`, because reentrant checkpointing refuses `grad`."""
        torch.autograd.backward(results, (self.d_out, self.d_final))
        found = [x.grad for x in self.leaves]
        for x in self.leaves:
            x.grad = None
        return [*results, *found]

    def check(self, results, **options):
        want = oracle.expected(self.arrays, *self.cotangents, **options)
        got = dict(zip(want, map(numpy, self.gradients(results)), strict=True))
        oracle.assert_close_by_head(got, want, TOLERANCE[self.backend])


def numpy(x):
    return x.detach().double().cpu().numpy()


def assert_equal(got, want):
    assert all(torch.equal(x, y) for x, y in zip(got, want, strict=True))


@compiled_backends
@pytest.mark.parametrize("T", [1, 70])
def test_gradients_of_equal_rows(T, backend):
    case = Case(backend, T=T)
    results = case.rule()
    case.check(results)
    with torch.no_grad():
        for got, want in zip(case.rule(), results, strict=True):
            assert_close(numpy(got), numpy(want), TOLERANCE[backend])


@compiled_backends
def test_gradients_where_a_key_repeats(backend):
    case = Case(backend, T=200, decay=1e-4)
    for x in case.arrays, dict(zip(case.arrays, (x.detach() for x in case.leaves), strict=True)):
        x["k"][:, 1:], x["beta"][:], x["initial_state"][:] = x["k"][:, :1], 0.75, 0
    case.check(case.rule())


@compiled_backends
def test_gradients_of_packed_documents_with_raw_kda_gates(backend):
    case, ids = Case(backend, kda=True, raw=True), np.ones((3, 70), np.int64)
    ids[0, 30:], ids[1, :9], ids[2, 66:] = 2**40, 0, 0
    results = case.rule(segment_ids=tensors(backend, ids)[0], lower_bound=-5.0)
    case.check(results, segment_ids=ids, lower_bound=-5.0)


def test_documents_keep_apart_whatever_their_ids():
    case = Case("xla")
    ids = (torch.arange(70) // 20).expand(3, -1)
    want = case.rule(segment_ids=ids + 1)
    assert_equal(case.rule(segment_ids=-1 - ids), want)
    assert_equal(case.rule(segment_ids=2**40 + ids), want)


@compiled_backends
def test_rows_without_tokens_pass_their_states_on(backend):
    case = Case(backend, T=0)
    _, final, *_, d_first = case.gradients(case.rule())
    assert torch.equal(final, case.leaves[-1]) and torch.equal(d_first, case.d_final)


def selectively(function, *args):
    policy = checkpoint.create_selective_checkpoint_contexts
    contexts = functools.partial(policy, [torch.ops.jaxgdn.gated_delta_rule.default])
    return checkpoint.checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


@compiled_backends
def test_checkpointing_changes_no_bit(backend):
    case = Case(backend)
    want = case.gradients(case.rule())
    for reentrant in (False, True):
        results = checkpoint.checkpoint(case.rule, *case.leaves, use_reentrant=reentrant)
        assert_equal(case.gradients(results)[2:], want[2:])
    assert_equal(case.gradients(selectively(case.rule, *case.leaves)), want)


@compiled_backends
def test_gradients_that_are_expanded_transposed_or_absent(backend):
    case = Case(backend)
    out, final = case.rule()
    grad = functools.partial(torch.autograd.grad, inputs=case.leaves, retain_graph=True)

    def dense(d_out, d_final):
        return grad((out, final), grad_outputs=(d_out, d_final))

    assert_equal(grad(out.sum()), dense(torch.ones_like(out), torch.zeros_like(final)))
    transposed = case.d_final.mT.contiguous().mT
    assert_equal(grad(final, grad_outputs=transposed), dense(torch.zeros_like(out), case.d_final))


@compiled_backends
def test_an_output_may_change_in_place_and_an_input_may_not(backend):
    case = Case(backend)
    want = case.gradients([2 * x for x in case.rule()])
    assert_equal(case.gradients([x.mul_(2) for x in case.rule()]), want)
    inputs = [x.clone() for x in case.leaves]
    results = case.rule(*inputs)
    inputs[1].mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        case.gradients(results)


@compiled_backends
def test_nothing_is_kept_unless_a_gradient_is_taken(backend, monkeypatch):
    from jaxgdn.torch._runtime.bridge import Bridge

    case, kept, run = Case(backend), [], Bridge._run

    def spy(*args):
        results = run(*args)
        kept.append(any(x is not None for x in results[2:]))
        return results

    monkeypatch.setattr(Bridge, "_run", spy)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            case.rule()
    case.rule(*(x.detach() for x in case.leaves))
    assert kept == [True, False, False, False]


@compiled_backends
def test_autocast_casts_q_k_and_v(backend):
    case = Case(backend, dtype="float32")
    case.d_out = case.d_out.bfloat16()
    want = case.gradients(case.rule(*(x.bfloat16() for x in case.leaves[:3]), *case.leaves[3:]))
    with torch.autocast(on_backend(backend), torch.bfloat16):
        results = case.rule(*case.leaves[:2], case.leaves[2].bfloat16(), *case.leaves[3:])
    assert_equal(case.gradients(results), want)


def test_a_second_derivative_and_torch_func_raise():
    case = Case("xla")
    for transform in (torch.func.grad, torch.func.vmap):
        with pytest.raises(RuntimeError):
            transform(lambda x: case.rule(x[0] * case.leaves[0], *case.leaves[1:])[0].sum())(
                torch.ones(1, 1)
            )
    [d_q] = torch.autograd.grad(case.rule()[0].sum(), case.leaves[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        (d_q.sum() + case.leaves[1].sum()).backward()


@compiled_backends
def test_torch_compile_makes_one_graph_for_all_sizes(backend):
    compiler = "aot_eager" if backend == "xla" else "inductor"
    compiled = torch.compile(gdn.gated_delta_rule, fullgraph=True, dynamic=True, backend=compiler)
    for case, stance in (Case(backend), "default"), (Case(backend, B=5, T=9), "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            results = compiled(*case.leaves[:5], initial_state=case.leaves[5], backend=backend)
        assert_equal(case.gradients(results), case.gradients(case.rule()))


@pytest.mark.gpu
def test_a_cuda_graph_captures_both_passes():
    case = Case("mosaic")

    def step():
        leaves = [x.detach().requires_grad_() for x in case.leaves]
        return torch.autograd.grad(case.rule(*leaves), leaves, (case.d_out, case.d_final))

    graph, got = capture(step)
    case.d_out.neg_()
    graph.replay()
    assert_equal(got, step())


@compiled_backends
@pytest.mark.parametrize("packed", [False, True])
def test_flas_function(packed, backend):
    case = Case(backend)
    *tokens, first = case.leaves
    cu_seqlens = 70 * torch.arange(4, device=first.device) if packed else None
    out, final = gdn.fla_chunk_gated_delta_rule(
        *(x.flatten(0, 1)[None] if packed else x for x in tokens),
        initial_state=first.mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=cu_seqlens,
        backend=backend,
    )
    case.check((out.view_as(tokens[2]), final.mT))


def test_flas_offsets_are_checked_in_training_too():
    tokens = Case("xla", B=1).leaves[:5]
    with pytest.raises(ValueError, match="cu_seqlens"):
        gdn.fla_chunk_gated_delta_rule(*tokens, cu_seqlens=torch.tensor([0, 50, 40, 70]))


def norm_operands(backend):
    """x, z, a weight, a bias and a residual; and the same in float64."""
    torch.manual_seed(0)
    dtype = torch.float32 if backend == "xla" else torch.bfloat16
    shapes = (37, 256), (37, 256), (256,), (256,), (37, 256)
    given = [torch.randn(shape).to(on_backend(backend), dtype) for shape in shapes]
    return ([x.to(kind, copy=True).requires_grad_() for x in given] for kind in (dtype, float))


def unit(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def assert_same_gradients(got, want, ours, exact, backend):
    cotangent = torch.randn_like(got)
    found = got, *torch.autograd.grad(got, ours, cotangent)
    expected = want, *torch.autograd.grad(want, exact, cotangent.double())
    for x, y in zip(found, expected, strict=True):
        assert_close(numpy(x), numpy(y), TOLERANCE[backend])


@compiled_backends
@pytest.mark.parametrize("compiled", [False, True])
def test_sglangs_norm(compiled, backend):
    ours, exact = (x[:4] for x in norm_operands(backend))
    x, z, weight, bias = exact
    groups = x.view(37, 2, 128)
    want = unit(groups - groups.mean(-1, keepdim=True)).view_as(x) * weight + bias
    norm = functools.partial(gdn.rms_norm_gated, eps=1e-5, group_size=128, backend=backend)
    norm = torch.compile(norm, fullgraph=True, backend="aot_eager") if compiled else norm
    got = norm(**dict(zip(("x", "z", "weight", "bias"), ours, strict=True)))
    assert_same_gradients(got, want * z * z.sigmoid(), ours, exact, backend)


@compiled_backends
def test_the_gated_norm_and_its_module(backend):
    (x, z, weight, _, residual), exact = norm_operands(backend)
    module = gdn.FusedRMSNormGated(256, activation="sigmoid", backend=backend)
    module.weight = torch.nn.Parameter(weight)
    del exact[3]

    def want(total):
        return unit(total) * exact[2] * exact[1].sigmoid()

    got = gdn.gated_rms_norm(x, z, weight, eps=1e-5, activation="sigmoid", backend=backend)
    assert_same_gradients(got, want(exact[0]), (x, z, weight), exact[:3], backend)
    ours = x, z, module.weight, residual
    assert_same_gradients(module(x.clone(), z), want(exact[0]), ours[:3], exact[:3], backend)
    got, total = torch.stack(module(x.clone(), z, residual, prenorm=True)), exact[0] + exact[3]
    assert_same_gradients(got, torch.stack([want(total), total]), ours, exact, backend)
