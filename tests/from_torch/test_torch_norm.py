"""The gated norms as SGLang and vLLM call them."""

import numpy as np
import oracle
import pytest

pytest.importorskip("torch")

import torch
from helpers import ROUNDING, Model, assert_close, compiled_backends, every_backend
from oracle import f64
from torch_helpers import capture, on_backend, tensors

import jaxgdn.torch as gdn

BF16 = ROUNDING["bfloat16"]


def inputs(backend):
    """x [T, heads, V], a projection that holds its gate, and a weight."""
    shapes = (5, 3, 128), (5, 4, 256), (128,)
    return tensors(backend, *map(lambda shape: Model().normal(*shape, dtype="bfloat16"), shapes))


@every_backend
@pytest.mark.parametrize("spaced", [False, True])
def test_the_gate_may_be_a_slice_with_a_head_axis(spaced, backend):
    x, projection, weight = inputs(backend)
    z = projection[:, 1:, 128:] if spaced else projection.view(5, 8, 128)[:, 2:5]
    options = {"weight": weight, "bias": None, "is_rms_norm": True, "backend": backend}
    out = gdn.rms_norm_gated(x=x.flatten(0, 1), z=z, **options)
    assert_close(out, oracle.gated_norm(x, z, weight).reshape(15, 128), BF16)
    with pytest.raises(AssertionError, match="`z`"):
        gdn.rms_norm_gated(x=x.flatten(0, 1), z=z[1:], **options)


@every_backend
@pytest.mark.parametrize(("affine", "activation"), [(True, "sigmoid"), (False, "silu")])
def test_the_module_overwrites_its_input(affine, activation, backend):
    x, projection, weight = inputs(backend)
    norm = gdn.FusedRMSNormGated(128, affine, 0.1, activation, x.device, x.dtype, backend=backend)
    norm.load_state_dict({"weight": weight} if affine else {})
    gate, given = projection[:, :3, :128], x[None].clone()
    if backend == "mosaic":
        graph, out = capture(lambda: norm(given, gate))
        given.copy_(x)
        graph.replay()
    else:
        out = norm(given, gate)
    want = oracle.gated_norm(x, gate, weight if affine else np.ones(128), 0.1, activation)
    assert_close(out, want[None], BF16)
    assert out.data_ptr() == given.data_ptr()


@compiled_backends
def test_the_module_adds_a_residual(backend):
    x, projection, _ = inputs(backend)
    norm = gdn.FusedRMSNormGated(128, device=x.device, backend=backend)
    gate, residual = projection[:, :3].chunk(2, dim=-1)
    out, total = norm(x.clone(), gate, residual.float(), prenorm=True)
    assert_close(total, f64(x) + f64(residual))
    assert_close(out, oracle.gated_norm(total, gate, np.ones(128), 1e-5), BF16)
    _, total = norm(x.clone(), gate, prenorm=True, residual_in_fp32=True)
    assert total.dtype == torch.float32 and torch.equal(total, x.float())


@compiled_backends
def test_the_module_compiles_and_takes_meta_tensors(backend):
    x, projection, _ = inputs(backend)
    norm = gdn.FusedRMSNormGated(128, device=on_backend(backend), backend=backend)
    gate, given = projection[:, :3, 128:], x.clone()
    compiler = "aot_eager" if backend == "xla" else "inductor"
    out = torch.compile(norm, fullgraph=True, backend=compiler)(given, gate)
    assert torch.equal(out, norm(x, gate)) and torch.equal(given, x)
    meta = gdn.FusedRMSNormGated(128, device="meta")
    assert meta(x.to("meta"), gate.to("meta")).shape == x.shape


def test_the_module_names_wrong_arguments():
    with pytest.raises(ValueError, match="`activation`"):
        gdn.FusedRMSNormGated(8, activation="tanh")
    with pytest.raises(AssertionError, match="`g`"):
        gdn.FusedRMSNormGated(8)(torch.ones(3, 8), torch.ones(2, 8))
    with pytest.raises(AssertionError, match="`weight`"):
        gdn.FusedRMSNormGated(4)(torch.ones(3, 8), torch.ones(3, 8))
