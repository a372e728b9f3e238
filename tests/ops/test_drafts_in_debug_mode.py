"""Debug mode catches a commit that does not fit the verify before it."""

import contextlib

import jax
import numpy as np
import pytest
from helpers import Model, conv_inputs, ints

import jaxgdn

TREE, SLOTS, CU = np.int32([[-1, 0, 0, 2]]), ints(1), ints(0, 4)


class Round:
    """One row's four drafts, verified in the ring and in the conv."""

    def __init__(self, front_end, parents):
        self.api, self.on, self.wrap = jaxgdn, lambda *x: x, lambda function: function
        self.error = ValueError
        if front_end == "jit":
            self.wrap, self.error = jax.jit, jax.errors.JaxRuntimeError
        if front_end == "torch":
            self.api = pytest.importorskip("jaxgdn.torch")
            from torch_helpers import tensors

            self.on = lambda *x: tensors("xla", *x)
        model, (x, weight, state, _) = Model(K=8, V=8), conv_inputs(4, 6)
        cache = self.api.ReplayCache.create(*self.on(model.pool(4)), num_key_heads=1)
        *conv, drafts = self.on(x, weight, state, np.zeros((4, 4, 6), np.float32))
        tokens, (*rows, tree) = self.on(*model.tokens(4)), self.on(SLOTS, CU, parents)

        def verify(cache, drafts):
            _, drafts = self.api.conv_verify(*conv, drafts, *rows, parents=tree)
            return self.api.verify(*tokens, cache, *rows, max_draft=4, parents=tree)[1], drafts

        self.conv, (self.cache, self.drafts) = conv[2], self.wrap(verify)(cache, drafts)

    def commit(self, accepted):
        self.cache = self.wrap(self.api.commit)(self.cache, *self.on(SLOTS, np.int32(accepted)))

    def conv_commit(self, accepted):
        held = self.conv, self.drafts, self.cache
        self.conv = self.wrap(self.api.conv_commit)(*held, *self.on(SLOTS, np.int32(accepted)))

    @contextlib.contextmanager
    def refused(self, phrase):
        with pytest.raises(self.error, match=phrase):
            yield
            jax.effects_barrier()
        jax._src.dispatch.runtime_tokens.clear()  # Or the next barrier raises the same error.


@pytest.fixture(params=["eager", "jit", "torch"])
def front_end(request):
    with jaxgdn.debug():
        yield request.param


@pytest.mark.parametrize(
    ("parents", "accepted"),
    [(TREE, [3]), (TREE, [[0, 1, 3, -1]]), (TREE, [[2, 3, -1, -1]]), (None, [[0, 2, -1, -1]])],
)
def test_a_commit_must_follow_a_path(front_end, parents, accepted):
    for step in (Round.conv_commit, Round.commit):
        verified = Round(front_end, parents)
        with verified.refused("no path from a root"):
            step(verified, accepted)


@pytest.mark.parametrize(
    ("parents", "accepted"), [(TREE, [2]), (TREE, [[0, 2, 3, -1]]), (TREE, [0]), (None, [4])]
)
def test_a_path_is_accepted(front_end, parents, accepted):
    verified = Round(front_end, parents)
    verified.conv_commit(accepted)
    verified.commit(accepted)
    kept = np.sum(np.int32(accepted) >= 0) if np.ndim(accepted) == 2 else accepted[0]
    assert verified.cache.cursors[1, 0, :2].tolist() == [kept, 0]


def test_the_conv_commits_once_and_first(front_end):
    twice, late = Round(front_end, None), Round(front_end, None)
    twice.conv_commit([2])
    with twice.refused("`conv_state` has changed"):
        twice.conv_commit([2])
    late.commit([2])
    with late.refused("conv_commit comes before commit"):
        late.conv_commit([2])


def test_a_verify_and_its_commit_in_one_program():
    layer = jaxgdn.Layer.random(
        jax.random.key(0), 8, num_key_heads=1, num_value_heads=1, key_size=8
    )

    @jax.jit
    def step(x, accepted):
        state = layer.init_state(2, ring_length=4, max_draft=4)
        _, state = layer.verify(x, state, SLOTS, CU, parents=TREE)
        return layer.commit(state, SLOTS, accepted)

    with jaxgdn.debug():
        assert step(Model().normal(4, 8), ints(2)).recurrent.cursors[1, 0, 0] == 2
        with pytest.raises(jax.errors.JaxRuntimeError, match="no path"):
            jax.block_until_ready(step(Model(seed=1).normal(4, 8), ints(3)))
            jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()
