import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ROUNDING,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    compiled_backends,
    every_backend,
    ints,
    offsets,
    on_device,
    relative_error,
    true_pool,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from oracle import Oracle

import jaxgdn


def random_tree(rng, lengths, max_draft):
    """Parents [rows, max_draft], and for each row a path from a root, padded with -1."""
    parents = np.array([[rng.integers(-1, t) for t in range(max_draft)] for _ in lengths], np.int32)
    paths = np.full_like(parents, -1)
    for row, length in enumerate(lengths):
        node, path = rng.integers(-1, length), []
        while node >= 0:
            node, path = parents[row, node], [node, *path]
        paths[row, : len(path)] = path
    return parents, paths


def check_rounds(model, ring_length, max_draft, lengths, rounds, tree, backend):
    cache, slots = (
        cache_for(model, len(lengths), ring_length, model.state),
        ints(*range(len(lengths))),
    )
    oracle, cu = Oracle(cache.pool), offsets(*lengths)
    tolerance = ROUNDING[model.state]
    for _ in range(rounds):
        tokens = model.tokens(cu[-1] + 1)
        parents, accepted = random_tree(model.rng, lengths, max_draft)
        if not tree:
            parents, accepted = None, ints(*(max(n - model.rng.integers(2), 0) for n in lengths))
        options = {"max_draft": max_draft, "parents": parents, "backend": backend}
        out, cache = jaxgdn.verify(*tokens, cache, slots, cu, **options)
        want = oracle.verify(tokens, slots, cu, parents)
        assert_close(out, want, max(tolerance, ROUNDING[model.dtype]))
        assert_close(true_pool(cache), oracle.pool, tolerance)
        cache = jaxgdn.commit(cache, slots, accepted, backend=backend)
        oracle.commit(slots, accepted)
    assert_close(true_pool(cache), oracle.pool, tolerance)


@every_backend
@pytest.mark.parametrize(
    ("model", "tree"),
    [
        (Model(K=128, V=128, dtype="bfloat16", state="bfloat16"), False),
        (Model(HV=3), True),
        (Model(HV=1, V=128, kda=True), True),
    ],
    ids=str,
)
def test_matches_the_float64_loop(model, tree, backend):
    check_rounds(model.fresh(), 4, 3, [3, 2], 3, tree, backend)


@compiled_backends
@pytest.mark.parametrize(
    ("model", "ring_length", "max_draft", "tree"),
    [
        (Model(H=2, HV=4, K=128, V=128, dtype="bfloat16"), 16, 4, False),
        (Model(H=2, HV=8, K=128, V=128, dtype="float16", state="float16"), 16, 16, True),
        (Model(K=128, V=128, kda=True), 32, 16, False),
        (Model(K=256, V=256), 11, 5, True),
    ],
    ids=str,
)
def test_long_rings_and_drafts(model, ring_length, max_draft, tree, backend):
    lengths = [max_draft, 0, 1, max_draft - 1]
    check_rounds(model.fresh(), ring_length, max_draft, lengths, 12, tree, backend)


@every_backend
@pytest.mark.parametrize("state", ["float32", "bfloat16"])
def test_huge_keys_meet_a_huge_state(state, backend):
    """The kernel multiplies q and k before it normalises them."""
    model, slots, cu = Model(dtype="bfloat16", state=state), ints(0), offsets(2)
    pool = jnp.asarray(model.pool(1) * 2.0**50, state)
    cache = jaxgdn.ReplayCache.create(pool, num_key_heads=1, ring_length=4)
    oracle = Oracle(cache.pool)
    for _ in range(2):
        qkv, *gates = model.tokens(2)
        tokens = (qkv * 2.0**50).astype(qkv.dtype), *gates
        out, cache = jaxgdn.verify(*tokens, cache, slots, cu, max_draft=2, backend=backend)
        assert_close(out, oracle.verify(tokens, slots, cu, None), ROUNDING["bfloat16"])
        cache = jaxgdn.commit(cache, slots, ints(2), backend=backend)
        oracle.commit(slots, ints(2))
    assert_close(true_pool(cache), oracle.pool, ROUNDING[state])


@backends("xla")
def test_trees_of_16_drafts_at_any_head_size(backend):
    check_rounds(Model(H=2, HV=4, K=5, V=7, kda=True), 32, 16, [16, 0, 1, 15], 12, True, backend)


@every_backend
def test_rejected_drafts_leave_no_trace(backend):
    """Ragged rows until the ring wraps, with huge and then NaN values in the rejected drafts."""
    model, slots, cu, accepted = (
        Model(HV=1),
        ints(2, 0, 3, 1),
        offsets(3, 1, 0, 4),
        ints(2, 1, 0, 4),
    )
    cache = cache_for(model, 4, 6)
    oracle = Oracle(cache.pool)
    for poison in (1000.0, np.nan, 1000.0):
        tokens = model.tokens(8)
        tokens[0][2, 0 if np.isnan(poison) else -64 :] = poison
        out, cache = jaxgdn.verify(*tokens, cache, slots, cu, max_draft=4, backend=backend)
        assert_close(np.delete(out, 2, 0), np.delete(oracle.verify(tokens, slots, cu), 2, 0))
        cache = jaxgdn.commit(cache, slots, accepted, backend=backend)
        oracle.commit(slots, accepted)
    assert_close(true_pool(cache), oracle.pool)


@every_backend
def test_wild_offsets_stay_in_bounds(backend, interpreter):
    model = Model(HV=1)
    cache, cu = cache_for(model, 5, 6), on_device(-5, 2, 99, 3, 2**31 - 1)
    out, new = jaxgdn.verify(
        *model.tokens(8), cache, ints(0, 1, 2, 3), cu, max_draft=4, backend=backend
    )
    assert out.shape == (8, 1, 64)
    assert_same_bits(true_pool(new), cache.pool)
    interpreter.clear()  # Rows that overlap do race for their outputs.


@every_backend
@pytest.mark.parametrize(("tokens", "rows"), [(0, 2), (3, 0)])
def test_nothing_to_verify(tokens, rows, backend):
    model, slots = Model(), ints(*range(rows))
    cache, cu = cache_for(model, 2, 4), np.zeros(rows + 1, np.int32)
    out, new = jaxgdn.verify(*model.tokens(tokens), cache, slots, cu, max_draft=2, backend=backend)
    assert out.shape == (tokens, 2, 64) and not out.any()
    assert_same_bits(true_pool(jaxgdn.commit(new, slots, cu[1:], backend=backend)), cache.pool)


@backends("xla", "interpret", "mosaic")
def test_operations_interleave_freely(backend):
    SLOTS, DRAFTS, slow = 3, 3, backend == "interpret"
    rows = st.permutations([*range(SLOTS), -1]).map(lambda order: ints(*order[:2]))

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model = Model()
            self.cache = cache_for(self.model, SLOTS, 5)
            self.oracle, self.paths = Oracle(self.cache.pool), {}

        @rule(slots=rows, force=st.tuples(st.booleans(), st.just(False)))
        def decode(self, slots, force):
            tokens, force = self.model.tokens(2), np.array(force)
            out, self.cache = jaxgdn.replay_decode(
                *tokens, self.cache, slots, force, backend=backend
            )
            assert_close(out, self.oracle.decode(tokens, slots))

        @rule(
            slots=rows, lengths=st.tuples(*[st.integers(0, DRAFTS)] * 2), then_commit=st.booleans()
        )
        def verify(self, slots, lengths, then_commit):
            tokens, cu = self.model.tokens(2 * DRAFTS), offsets(*lengths)
            parents, paths = random_tree(self.model.rng, lengths, DRAFTS)
            options = {"max_draft": DRAFTS, "parents": parents, "backend": backend}
            out, self.cache = jaxgdn.verify(*tokens, self.cache, slots, cu, **options)
            assert_close(out, self.oracle.verify(tokens, slots, cu, parents))
            self.paths.update(zip(slots.tolist(), paths, strict=True))
            if then_commit:
                self.commit(slots)

        @rule(slots=rows)
        def commit(self, slots):
            nothing = np.full(DRAFTS, -1, np.int32)
            paths = np.stack([self.paths[s] if s in self.oracle.drafts else nothing for s in slots])
            self.cache = jaxgdn.commit(self.cache, slots, paths, backend=backend)
            self.oracle.commit(slots, paths)

        @rule(slots=rows)
        def flush(self, slots):
            self.cache = jaxgdn.flush(self.cache, slots, backend=backend)
            live = slots[slots >= 0]
            assert_close(self.cache.pool[live], self.oracle.pool[live])

        @rule(slot=st.integers(0, SLOTS - 1))
        def reset(self, slot):
            self.cache = jaxgdn.reset(self.cache, ints(slot))
            self.oracle.pool[slot] = 0
            self.oracle.drafts.pop(slot, None)

        @rule(pair=st.permutations(range(SLOTS)))
        def copy(self, pair):
            source, target, _ = pair
            self.cache = jaxgdn.copy_slots(self.cache, ints(source), ints(target))
            self.oracle.pool[target] = self.oracle.pool[source]
            self.oracle.drafts.pop(target, None)
            if source in self.oracle.drafts:
                self.oracle.drafts[target] = self.oracle.drafts[source]
                self.paths[target] = self.paths[source]

        @invariant()
        def states_agree(self):
            assert_close(true_pool(self.cache), self.oracle.pool)

    budget = settings(max_examples=2 if slow else 30, stateful_step_count=12 if slow else 40)
    run_state_machine_as_test(Machine, settings=budget)


@every_backend
def test_a_flush_between_verify_and_commit(backend):
    model, slots, cu = Model(HV=1), ints(0), offsets(3)
    cache = cache_for(model, 1, 8)
    oracle = Oracle(cache.pool)
    for _ in range(2):
        tokens = model.tokens(3)
        _, cache = jaxgdn.verify(*tokens, cache, slots, cu, max_draft=3, backend=backend)
        cache = jaxgdn.flush(cache, slots, backend=backend)
        assert_close(cache.pool, oracle.pool)
        cache = jaxgdn.commit(cache, slots, ints(2), backend=backend)
        oracle.prefill(tokens, slots, [0, 2])
    assert_close(true_pool(cache), oracle.pool)


@compiled_backends
def test_error_levels_off_over_2048_rounds_of_nearly_parallel_keys(backend):
    model, rounds, slots = Model(HV=1, K=128, V=128, log_rate=-9.0), 2048, ints(0)
    tokens, cache = model.tokens(4 * rounds), cache_for(model, 1, 16)
    keys = tokens[0][:, 128:256]
    keys[:] = np.repeat(keys[::4], 4, axis=0) + 0.01 * keys
    oracle, errors = Oracle(cache.pool), []

    def one_round(cache, drafts):
        verify = functools.partial(jaxgdn.verify, max_draft=4, backend=backend)
        _, cache = verify(*drafts, *tokens[3:], cache, slots, offsets(4))
        return jaxgdn.commit(cache, slots, ints(3), backend=backend), None

    for half in np.split(np.arange(4 * rounds).reshape(rounds, 4), 2):
        cache, _ = jax.lax.scan(one_round, cache, [x[half] for x in tokens[:3]])
        kept = half[:, :3].ravel()
        oracle.prefill([*(x[kept] for x in tokens[:3]), *tokens[3:]], slots, [0, len(kept)])
        errors.append(relative_error(true_pool(cache), oracle.pool))
    assert errors[1] < min(1e-4, 1.5 * errors[0])
