"""Top-k gating as SGLang's two releases call it."""

import numpy as np
import pytest
from helpers import Model, assert_close, assert_same_bits, compiled_backends
from oracle import grouped_top_k

torch = pytest.importorskip("torch")

from torch_helpers import tensors  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402


def router(backend, tokens=5, experts=256):
    normal = Model().normal
    return tensors(backend, normal(tokens, 8), normal(tokens, experts), normal(experts) / 8)


@compiled_backends
@pytest.mark.parametrize(
    ("groups", "shared", "renormalize", "applied"),
    [((8, 4), 0, True, True), ((8, 4), 2, True, False), ((1, 1), 1, False, True)],
)
def test_biased_grouped_topk(groups, shared, renormalize, applied, backend):
    given = router(backend)
    weights, ids = gdn.biased_grouped_topk(
        *given, 8 + shared, renormalize, *groups, shared, 2.5, applied, backend=backend
    )
    want, chosen = grouped_top_k(*given[1:], 8, *groups)
    want *= (2.5 if applied else 1) / (want.sum(axis=1, keepdims=True) if renormalize else 1)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == [[*row, *range(256, 256 + shared)] for row in chosen]
    assert_close(weights, np.c_[want, np.full((5, shared), 1 if applied else 1 / 2.5)])


@compiled_backends
def test_fused_topk_packs_its_results_and_marks_padding(backend):
    hidden, logits, _ = router(backend)
    plain = gdn.fused_topk(hidden, logits, 4, True, num_fused_shared_experts=1, backend=backend)
    assert_same_bits(plain, gdn.topk_gating(logits, 4, backend=backend))
    packed, count = torch.empty_like(plain[1]), plain[1].new_tensor(3)
    options = {"packed_out": packed, "num_token_non_padded": count, "backend": backend}
    weights, ids = gdn.fused_topk(hidden, logits, 4, True, **options)
    assert_same_bits((weights[:3], ids[:3]), (plain[0][:3], plain[1][:3]))
    assert (ids[3:] == -1).all() and not weights[3:].any()
    halves = packed.view(torch.bfloat16)[:, ::2], packed.view(torch.int16)[:, 1::2]
    assert_same_bits(halves, (weights.bfloat16(), ids))


def test_bad_top_k_arguments():
    given = router("xla")
    with pytest.raises(ValueError, match="`num_fused_shared_experts` = 2 must be below"):
        gdn.biased_grouped_topk(*given, 2, True, 8, 4, 2)
    with pytest.raises(ValueError, match="`packed_out` must have"):
        gdn.fused_topk(*given[:2], 2, True, packed_out=torch.zeros(5, 2))


@compiled_backends
def test_grouped_routing_compiles_and_takes_meta_tensors(backend):
    def choose(*given):
        return gdn.biased_grouped_topk(*given, 9, True, 8, 4, 1, 2.5, True, backend=backend)

    given, compiler = router(backend), "aot_eager" if backend == "xla" else "inductor"
    got = torch.compile(choose, fullgraph=True, backend=compiler)(*given)
    assert_same_bits(got, choose(*given))
    if backend == "xla":
        assert [x.shape for x in choose(*(x.to("meta") for x in given))] == [(5, 9)] * 2
