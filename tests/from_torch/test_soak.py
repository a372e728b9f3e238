"""A server's day in small: mixed calls of random sizes, with bad indices among the good ones."""

import numpy as np
import oracle
import pytest
from helpers import assert_close, backends, conv_sequences, offsets, qwen
from oracle import Oracle, f64

torch = pytest.importorskip("torch")

from torch_helpers import on_backend, tensors  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402
from jaxgdn.torch._runtime.compile import compiled  # noqa: E402

SLOTS, DRAFTS, EXPERTS, TOP_K, TOLERANCE = 12, 4, 64, 6, 2e-2


class Server:
    def __init__(self, backend, max_batch):
        self.model, self.backend, self.max_batch = qwen(H=2, HV=4), backend, max_batch
        model, self.rng = self.model, self.model.rng
        self.cache = gdn.ReplayCache.create(*self.on(model.pool(SLOTS)), num_key_heads=model.H)
        shapes = (model.width, 4), (SLOTS, model.width, 3), (model.V,)
        self.weight, self.conv, self.norm = self.on(*(model.normal(*x) for x in shapes))
        self.want, self.want_conv = Oracle(self.cache.pool), f64(self.conv)

    def on(self, *arrays):
        return tensors(self.backend, *arrays)

    def warm_up(self):
        return gdn.warm_up(
            self.cache,
            *self.on(self.model.A_log, self.model.dt_bias),
            num_key_heads=self.model.H,
            max_batch=self.max_batch,
            max_draft=DRAFTS,
            conv_weight=self.weight,
            conv_state=self.conv,
            norm_weight=self.norm,
            num_experts=EXPERTS,
            top_k=TOP_K,
            backend=self.backend,
            progress=False,
        )

    def slots(self):
        """A few live slots among padding of every kind, as int64 or as a slice of int32."""
        rows = round(self.max_batch ** self.rng.random())
        wide = self.rng.random() < 0.5
        bad = [-1, -7, SLOTS, 2**31 - 1, *[2**32 + 1, -(2**32)] * wide]
        slots, live = self.rng.choice(bad, rows), min(rows, self.rng.integers(1, 6))
        slots[self.rng.permutation(rows)[:live]] = self.rng.permutation(SLOTS)[:live]
        lead = self.rng.integers(70)
        [given] = self.on(np.pad(slots, (lead, 0)).astype(np.int64 if wide else np.int32))
        return slots, given[lead:]

    def lengths(self, slots, most):
        live = (slots >= 0) & (slots < SLOTS)
        cu = offsets(*self.rng.integers(0, np.where(live, most, 2) + 1))
        return cu, int(cu[-1] + self.rng.integers(1, 4))  # The last tokens belong to no row.

    def replay(self):
        slots, given = self.slots()
        tokens = self.model.tokens(len(slots))
        out, _ = gdn.replay_decode(*self.on(*tokens), self.cache, given, backend=self.backend)
        assert_close(out, self.want.decode(tokens, slots), TOLERANCE)

    def decode(self):
        slots, given = self.slots()
        tokens = self.model.tokens(len(slots))
        gdn.flush(self.cache, given, backend=self.backend)
        out, _ = gdn.decode(*self.on(*tokens), self.cache.pool, given, backend=self.backend)
        assert_close(out, self.want.decode(tokens, slots), TOLERANCE)

    def fused(self):
        slots, given = self.slots()
        qkv, *rest = self.model.tokens(len(slots))
        z = self.model.normal(len(slots), 4, 128, dtype="bfloat16")
        inputs, gates = self.on(qkv, z, *rest[:2]), self.on(*rest[2:])
        held = self.weight, *gates, self.norm, self.conv, self.cache, given
        out, _, _ = gdn.fused_decode(*inputs, *held, backend=self.backend)
        filtered = f64(self.weight), self.want_conv, None, slots, range(len(slots) + 1)
        qkv, self.want_conv = conv_sequences(qkv, *filtered)
        want = oracle.gated_norm(self.want.decode((qkv, *rest), slots), z[:, None], self.norm)
        assert_close(out, want, TOLERANCE)

    def speculate(self):
        (slots, given), parents = self.slots(), None
        cu, count = self.lengths(slots, DRAFTS)
        tokens, accepted = self.model.tokens(count), self.rng.integers(0, np.diff(cu) + 1)
        if self.rng.random() < 0.5:
            parents = np.tile(np.int32([-1, 0, 0, 2]), (len(slots), 1))
            path = np.array([0, 2, 3, -1])
            accepted = np.where((path >= 0) & (path < accepted[:, None]), path, -1)
        *inputs, bounds, tree, kept = self.on(*tokens, cu, parents, accepted)
        options = {"max_draft": DRAFTS, "parents": tree, "backend": self.backend}
        out, _ = gdn.verify(*inputs, self.cache, given, bounds, **options)
        assert_close(out, self.want.verify(tokens, slots, cu, parents), TOLERANCE)
        gdn.commit(self.cache, given, kept, backend=self.backend)
        live = (slots >= 0) & (slots < SLOTS)
        self.want.commit(slots[live], accepted[live])

    def prefill(self):
        slots, given = self.slots()
        cu, count = self.lengths(slots, self.rng.choice([20, 20, 140]))
        tokens, fresh = self.model.tokens(count), self.rng.random(len(slots)) < 0.3
        *inputs, bounds, flags = self.on(*tokens, cu, fresh)
        out, _ = gdn.prefill(*inputs, self.cache, given, bounds, flags, backend=self.backend)
        assert_close(out, self.want.prefill(tokens, slots, cu, fresh), TOLERANCE)
        packed = self.weight, None, self.conv, bounds, None, given, ~flags
        out = gdn.causal_conv1d_fn(inputs[0].T, *packed, backend=self.backend)
        filtered = f64(self.weight), self.want_conv, None, slots, cu, fresh
        want, self.want_conv = conv_sequences(tokens[0], *filtered)
        assert_close(out.T, want, TOLERANCE)

    def route(self):
        logits = self.model.normal(len(self.slots()[0]), EXPERTS, dtype="bfloat16")
        routing = gdn.route(*self.on(logits), TOP_K, backend=self.backend)
        ids = np.argsort(-f64(logits), axis=1, kind="stable")[:, :TOP_K]
        want = ids, *oracle.sorted_routes(ids, EXPERTS, False)
        assert [x.tolist() for x in routing[1:]] == [x.tolist() for x in want]

    def serve(self, count):
        steps = self.replay, self.decode, self.fused, self.speculate, self.prefill, self.route
        for i in self.rng.permutation(count):
            steps[i % len(steps)]()
        everyone = torch.arange(SLOTS, device=on_backend(self.backend))
        gdn.flush(self.cache, everyone, backend=self.backend)
        assert_close(self.cache.pool, self.want.pool, TOLERANCE)
        assert_close(self.conv, self.want_conv)


@backends("mosaic")
def test_after_one_warm_up_nothing_compiles_and_every_live_row_is_right(backend):
    server = Server(backend, max_batch=512)
    assert server.warm_up() > 10
    before = compiled.cache_info().misses
    server.serve(1338)  # Six steps make nine calls, so these are over 2,000.
    assert compiled.cache_info().misses == before


@backends("xla")
def test_the_route_through_jax_pads_its_batches_unseen(backend):
    Server(backend, max_batch=4).serve(12)
