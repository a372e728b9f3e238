"""Rings that go with an engine's running requests, beside the true states."""

import numpy as np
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

from torch_helpers import tensors  # noqa: E402

from jaxgdn.torch._engines.sglang.rings import RequestRings  # noqa: E402
from pallas_kernels.spec import ConvAndNorm, Rule, Saves, Tokens  # noqa: E402

kinds = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
formats = pytest.mark.parametrize("compressed", [False, True], ids=["floats", "int8"])
TREES = ints([-1, 0, 0, 1], [0, 0, 1, 2], [-1, 0, 0, 0])


class Engine:
    def __init__(self, model, backend, layers=2, slots=6, ring_length=6, compressed=False):
        self.model, self.backend = model, backend
        states = np.stack([model.pool(slots) for _ in range(layers)])
        self.weight = model.normal(model.width, 4)
        self.histories = [model.normal(slots, model.width, 3) for _ in range(layers)]
        self.pool, *self.convs = tensors(backend, states, *self.histories)
        self.truths = [*map(Oracle, states)]
        kind = {"H": model.H, "kda": model.kda, "ring_length": ring_length, "backend": backend}
        self.rings = RequestRings(self.pool, 3, **kind, compressed=compressed)
        self.tolerance = 2e-2 if compressed else 1e-5 if model.dtype == "float32" else 1e-2

    def claim(self, slots, requests):
        slots, requests = tensors(self.backend, slots, requests)
        return slots, self.rings.claim(slots, requests)

    def step(self, slots, requests, save_slots=None):
        rows, cu = self.claim(slots, requests), offsets(*[1] * len(slots))
        for layer, truth in enumerate(self.truths):
            raw, *gates = self.model.tokens(len(slots))
            weight, *given = tensors(self.backend, self.weight, raw, *gates)
            around = ConvAndNorm(None, weight, None, None, self.convs[layer])
            out = self.rings.decode(layer, Tokens(*given), around, *rows, rule=Rule(), norm=None)
            qkv, self.histories[layer] = conv_sequences(
                raw, self.weight, self.histories[layer], None, slots, cu
            )
            assert_close(out, truth.decode((qkv, *gates), slots), self.tolerance)
            assert_close(self.convs[layer], self.histories[layer])
        if save_slots is not None:
            self.copy(slots, save_slots)

    def copy(self, slots, save_slots):
        wanted = (slots >= 0) & (save_slots >= 0)
        sources, targets = slots[wanted].tolist(), save_slots[wanted].tolist()
        self.pool[:, targets] = self.pool[:, sources]
        self.rings.save(*tensors(self.backend, slots, save_slots))
        for truth in self.truths:
            truth.pool[targets] = truth.pool[sources]

    def clear(self, slot):
        self.rings.forget(*tensors(self.backend, ints(slot)))
        self.pool[:, slot] = 0
        for truth in self.truths:
            truth.pool[slot] = 0

    def round(self, slots, requests, last, parents=None, saves=None):
        """Four drafts for each row."""
        rows, cu = self.claim(slots, requests), offsets(*[4] * len(slots))
        tree, lasts, packing = tensors(self.backend, parents, last, cu)
        for layer, truth in enumerate(self.truths):
            tokens = self.model.tokens(cu[-1])
            given = Tokens(*tensors(self.backend, *tokens))
            out = self.rings.verify(layer, given, *rows, packing, tree, rule=Rule(), max_draft=4)
            roots = None if parents is None else np.where(np.arange(4) == 0, -1, parents)
            assert_close(out, truth.verify(tokens, slots, cu, roots), self.tolerance)
            for slot, draft, target in zip(slots, *saves or [[-1] * len(slots)] * 2, strict=True):
                if slot >= 0 and draft >= 0:
                    truth.pool[target] = truth.drafts[slot][draft]
            truth.commit(slots, last + 1)
        self.rings.accept(rows[0], lasts, tree, saves and Saves(*tensors(self.backend, *saves)))

    def check(self, *slots, settle=True):
        if settle:
            self.rings.settle(*tensors(self.backend, ints(*slots)))
        for pool, truth in zip(self.pool, self.truths, strict=True):
            assert_close(pool[[*slots]], truth.pool[[*slots]], self.tolerance)


def realistic(backend, kda):
    heads = {"H": 4, "HV": 4 if kda else 16}
    return qwen(kda=kda, dtype="float32", **heads) if backend == "mosaic" else Model(kda=kda)


@every_backend
@formats
def test_a_step_is_saved_and_its_ring_passes_to_another_request(backend, compressed):
    engine = Engine(Model(HV=1), backend, compressed=compressed)
    engine.step(ints(4, -1), ints(2, 0), save_slots=ints(1, 3))
    engine.check(1, 3, settle=False)
    engine.claim(ints(5), ints(2))
    engine.check(4, settle=False)


@compiled_backends
@kinds
@formats
def test_decoding_requests_come_and_go_with_records_pending(backend, kda, compressed):
    engine = Engine(realistic(backend, kda), backend, compressed=compressed)
    for _ in range(5):
        engine.step(ints(1, 2, -1), ints(0, 2, 1))
    engine.step(ints(1, 2, 3), ints(0, 2, 1), ints(0, -1, 4))  # The first two rings fold.
    engine.check(0, 4, settle=False)
    engine.step(ints(1, 2, 3), ints(0, 2, 1))
    # Request 0 ends, and its slot takes a prefix. Request 2 ends, and its slot is cleared.
    engine.step(ints(3, -1, -1), ints(1, 0, 2), ints(1, 5, 5))
    engine.clear(2)
    # Their numbers return with other slots, and what their rings held must go nowhere.
    engine.step(ints(0, 4, 3), ints(0, 2, 1))
    engine.check(1, 2, 5, settle=False)
    engine.step(ints(4, 0, -1), ints(0, 2, 1))  # Two requests swap their slots.
    engine.copy(ints(1, -1, -1), ints(3, 4, 4))  # No request follows this source.
    engine.check(0, 4, 4, 3, 1, 2, 5)


@compiled_backends
@formats
def test_rings_may_lose_their_contents_between_requests(backend, compressed):
    engine = Engine(Model(), backend, compressed=compressed)
    engine.step(ints(1, 2), ints(0, 1))
    running, ring, _ = engine.rings._all
    for x in (*ring, *running[: 1 + compressed]):
        x.fill_(float("nan") if x.is_floating_point() else 99)
    for slot in (1, 3):
        engine.clear(slot)
    engine.step(ints(1, 3), ints(0, 1))
    engine.check(1, 3)


@compiled_backends
def test_a_running_8_bit_request_does_not_use_its_slot(backend):
    engine = Engine(Model(), backend, compressed=True)
    engine.claim(ints(3), ints(1))
    engine.pool[:, 3] = float("nan")
    for _ in range(7):
        engine.step(ints(3), ints(1))
    assert np.isnan(f64(engine.pool[:, 3])).all()
    engine.check(3)


@every_backend
@pytest.mark.parametrize(("kda", "tree"), [(False, False), (True, True)], ids=["gdn", "kda-trees"])
def test_a_round_is_saved_and_settled_in_all_layers(backend, kda, tree):
    engine, parents = Engine(Model(kda=kda, HV=1), backend), TREES[:1] if tree else None
    engine.round(ints(4), ints(2), ints(3), parents, saves=(ints(1), ints(0)))
    engine.check(0, settle=False)
    engine.check(4, 4, 1)


@every_backend
@pytest.mark.parametrize("tree", [False, True], ids=["chains", "trees"])
def test_a_commit_of_a_draft_that_was_not_verified_gives_nan(backend, tree):
    engine, parents = Engine(Model(HV=1), backend, layers=1), TREES[:2] if tree else None
    accept, [wrong] = engine.rings.accept, tensors(backend, ints(4, -1))
    engine.rings.accept = lambda slots, _, *rest: accept(slots, wrong, *rest)
    engine.round(ints(4, 2), ints(2, 0), ints(3, -1), parents, (ints(1, -1), ints(0, 1)))
    engine.rings.settle(*tensors(backend, ints(4)))
    assert engine.pool[:, [0, 4]].isnan().all()
    engine.check(1, 2, 3)


@compiled_backends
@kinds
@pytest.mark.parametrize("form", ["chains", "trees", "int8"])
def test_speculating_requests_come_and_go_with_records_pending(backend, kda, form):
    engine = Engine(realistic(backend, kda), backend, compressed=form == "int8")
    parents = None if form == "chains" else TREES
    for last in ([3, 2, 0], [0, 3, 1], [2, 0, 3], [1, 1, 1]):  # The rings fill up and fold.
        engine.round(ints(1, 2, -1), ints(0, 2, 1), ints(*last), parents)
    # Request 2 ends, and another takes its number. Request 0 ends, and its slot takes a prefix.
    saves = ints(0, -1, 1), ints(1, 5, 0)
    engine.round(ints(3, 4, -1), ints(1, 2, 0), ints(3, 0, 1), parents, saves)
    engine.check(0, 1, 2, 5, settle=False)
    engine.round(ints(5, 3, 4), ints(0, 1, 2), ints(1, 2, 3), parents)
    engine.check(1, 3, 3, 0, 2, 4, 5, 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model", [qwen(H=16, HV=32, state="bfloat16"), qwen(H=3, HV=3, K=96, V=192, kda=True)], ids=str
)
@formats
def test_long_rings_and_other_heads(model, compressed):
    engine = Engine(model.fresh(), "mosaic", layers=3, ring_length=16, compressed=compressed)
    for _ in range(7):
        engine.round(
            ints(1, 2, 3), ints(0, 2, 1), ints(3, 2, 1), TREES, (ints(1, -1, 0), ints(0, 4, 5))
        )
    engine.check(*range(6))
