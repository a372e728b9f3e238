"""Head sizes that are not powers of two, in every kernel that takes a few tokens at a time."""

import functools

import numpy as np
import pytest
from helpers import (
    ROUNDING,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    conv_inputs,
    conv_sequences,
    ints,
    needs_mosaic,
    offsets,
)
from oracle import Oracle, f64, gated_norm

import jaxgdn

RULE, SLOTS, RING = {"beta_scale": 2.0}, ints(2, -1), 4
OLMO_HYBRID = Model(H=30, HV=30, K=96, V=192, dtype="bfloat16")
#: Between them: a narrow swizzle, a V that ends within a band, and a last slab that is short.
FEW = [
    Model(HV=1, K=96, V=96, dtype="bfloat16", state="bfloat16"),
    Model(HV=1, K=160, V=96, kda=True),
]
#: With those, each size is a K and a V, and each dtype of state meets both widths of swizzle.
MORE = [
    OLMO_HYBRID,
    Model(H=2, HV=4, K=64, V=160, kda=True, state="bfloat16"),
    Model(K=128, V=224),
    Model(K=192, V=256, kda=True, dtype="float16", state="float16"),
    Model(HV=3, K=224, V=64, state="float16"),
    Model(K=224, V=128, kda=True, state="bfloat16"),
    Model(K=256, V=224, state="bfloat16"),
]


def on(*names):
    """Parametrises by `model` and `backend`. The interpreters get only a few models."""
    cases = [
        pytest.param(model, name, marks=pytest.mark.gpu if name == "mosaic" or more else ())
        for more, models in enumerate([FEW, MORE])
        for model in models
        for name in names
        if not (more and name == "interpret")
    ]
    return pytest.mark.parametrize(("model", "backend"), cases, ids=str)


class Server:
    """Makes calls on a pool or a cache of four slots, and checks each against the oracle."""

    def __init__(self, model, backend, ring):
        self.model, self.backend, self.ring = model.fresh(), backend, ring
        self.state = cache_for(self.model, 4, RING, model.state) if ring else self.model.pool(4)
        self.oracle, self.first = Oracle(self.pool, **RULE), f64(self.pool)
        self.tolerance = max(ROUNDING[model.dtype], ROUNDING[model.state])

    @property
    def pool(self):
        return self.state.pool if self.ring else self.state

    def call(self, name, *args, **options):
        return getattr(jaxgdn, name)(*args, **{"backend": self.backend} | options)

    def decode(self):
        name, tokens = "replay_decode" if self.ring else "decode", self.model.tokens(2)
        out, self.state = self.call(name, *tokens, self.state, SLOTS, **RULE)
        assert_close(out, self.oracle.decode(tokens, SLOTS), self.tolerance)

    def fused_decode(self, steps):
        model = self.model
        _, weight, conv_state, bias = conv_inputs(0, model.width, dtype=model.dtype)
        history, norm_weight = f64(conv_state), model.normal(model.V)
        for _ in range(steps):
            (qkv, a, b, *gates), z = model.tokens(2), model.normal(2, model.HV, model.V)
            inputs = qkv, z, a, b, weight, *gates, norm_weight, conv_state, self.state, SLOTS, bias
            out, conv_state, self.state = self.call("fused_decode", *inputs, **RULE)
            mixed, history = conv_sequences(qkv, weight, history, bias, SLOTS, range(3))
            want = self.oracle.decode((mixed, a, b, *gates), SLOTS)
            assert_close(out, gated_norm(want, z[:, None], norm_weight), self.tolerance)
        assert_same_bits(conv_state, history)

    def verify(self):
        """Three drafts, of which the last is the first's child and moves down in the commit."""
        tokens, cu = self.model.tokens(4), offsets(3, 1)
        parents, paths = ints([-1, 0, 0], [-1, 0, 1]), ints([0, 2, -1], [-1, -1, -1])
        options = RULE | {"max_draft": 3, "parents": parents}
        out, self.state = self.call("verify", *tokens, self.state, SLOTS, cu, **options)
        assert_close(out, self.oracle.verify(tokens, SLOTS, cu, parents), self.tolerance)
        self.state = self.call("commit", self.state, SLOTS, paths)
        self.oracle.commit(SLOTS, paths)

    def check_states(self):
        if self.ring:
            backend = "xla" if self.backend == "triton" else self.backend
            self.state = self.call("flush", self.state, SLOTS, backend=backend)
        assert_close(self.pool[2], self.oracle.pool[2], ROUNDING[self.model.state])
        assert_same_bits(np.delete(f64(self.pool), 2, 0), np.delete(self.first, 2, 0))


class TorchServer(Server):
    """The same from torch, with gaps between the slots of the pool."""

    def __init__(self, model, backend, ring):
        import torch_helpers

        import jaxgdn.torch

        super().__init__(model, backend, ring)
        self.tensors = functools.partial(torch_helpers.tensors, backend)
        pool, self.buffer = torch_helpers.within(*self.tensors(self.pool), gap=264, lead=8)
        options = {"num_key_heads": model.H, "ring_length": RING}
        self.state = jaxgdn.torch.ReplayCache.create(pool, **options) if ring else pool

    def call(self, name, *args, **options):
        def convert(x):
            return self.tensors(x)[0] if isinstance(x, np.ndarray) else x

        options = {"backend": self.backend} | {key: convert(x) for key, x in options.items()}
        return getattr(jaxgdn.torch, name)(*map(convert, args), **options)


@on("interpret", "mosaic", "triton")
@pytest.mark.parametrize("ring", [False, True], ids=["plain", "replay"])
def test_decode(model, ring, backend):
    server = Server(model, backend, ring)
    for _ in range(RING + 1 if ring else 1):
        server.decode()
    server.check_states()


@on("interpret", "mosaic")
@pytest.mark.parametrize("ring", [False, True], ids=["plain", "replay"])
def test_fused_decode(model, ring, backend):
    server = Server(model, backend, ring)
    server.fused_decode(RING + 1 if ring and backend == "mosaic" else 2)
    server.check_states()


@on("interpret", "mosaic")
def test_verify_and_commit(model, backend):
    server = Server(model, backend, ring=True)
    server.verify()
    server.verify()  # These drafts do not fit behind the first, which are folded in.
    server.check_states()


@backends("mosaic", "triton", gpu_only=["triton"])
@pytest.mark.parametrize("ring", [False, True], ids=["plain", "replay"])
@pytest.mark.parametrize("model", [OLMO_HYBRID, FEW[0]], ids=str)
def test_from_torch_with_a_strided_pool(model, ring, backend):
    pytest.importorskip("torch")
    server = TorchServer(model, backend, ring)
    for _ in range(RING + 1):
        server.decode()
    if backend == "mosaic":
        server.fused_decode(2)
        if ring:
            server.verify()
    server.check_states()
    assert (server.buffer[:8] == 7).all() and (server.buffer[8:].view(4, -1)[:, -264:] == 7).all()


@needs_mosaic
@pytest.mark.parametrize(("K", "V"), [(32, 64), (80, 128), (128, 288)])
@pytest.mark.parametrize("ring", [False, True], ids=["plain", "replay"])
def test_other_sizes_are_refused_by_name(K, V, ring):
    with pytest.raises(ValueError, match=f"64 to 256 in steps of 32, not K = {K}, V = {V}"):
        Server(Model(K=K, V=V), "mosaic", ring).decode()
