"""One step of generation, as one device computes it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgdn._core.backends import BackendName
from jaxgdn._generation import drafts, sampling
from jaxgdn._generation.batch import Batch, dispatcher_for, run_block
from jaxgdn._generation.sampling import Method
from jaxgdn._generation.scheduler import Chunk
from jaxgdn._generation.state import Rows, Shape, State
from jaxgdn._models.blocks import Run, Weights


class Spoken(NamedTuple):
    """In a step, each slot has `counts` new tokens, with their log-probabilities if wanted."""

    tokens: Any
    counts: Any
    logprobs: Any


class Step(NamedTuple):
    """All that is compiled in."""

    run: Run
    attention: BackendName
    shape: Shape
    method: Method
    logprobs: bool

    def __call__(
        self, weights: Weights, state: State, decoding: jax.Array, chunks: jax.Array | None
    ) -> tuple[State, Spoken]:
        """One step with `chunks`, or else a burst of them. `Spoken` has an axis for those."""

        def once(state: State, _: None) -> tuple[State, Spoken]:
            return self._once(weights, state, decoding, chunks)

        if chunks is None and self.shape.burst > 1:
            return jax.lax.scan(once, state, length=self.shape.burst)
        state, spoken = once(state, None)
        return state, jax.tree.map(lambda x: x[None], spoken)

    def _once(
        self, weights: Weights, state: State, decoding: jax.Array, chunks: jax.Array | None
    ) -> tuple[State, Spoken]:
        """Advances the rows that are `decoding`. Without `chunks` it verifies their drafts too."""
        rows = state.rows
        speaks, last = decoding & (rows.lengths < rows.ends), rows.lengths[:, None] - 1
        if chunks is None and self.shape.drafts:
            state = self._with_drafts(weights, state, speaks)
            rows, last = state.rows, last + jnp.arange(self.shape.drafts + 1)
        prompts = None if chunks is None else Chunk(*chunks.T)
        batch = Batch.of(
            jnp.where(speaks[:, None], last, -1), rows.pages, prompts, self.shape.chunk
        )
        hidden, layers = self.forward(weights, state, batch)

        # Where a prompt ends, its last token takes the place of its idle row.
        wanted = jnp.arange(last.size).reshape(last.shape)
        if prompts:
            is_last = prompts.start + prompts.length == rows.prompts[prompts.slot]
            slots = jnp.where(is_last & (prompts.slot >= 0), prompts.slot, len(last))
            wanted = wanted.at[slots, 0].set(batch.offsets[1:] - 1, mode="drop")
            speaks = speaks.at[slots].set(True, mode="drop")
        tokens, logprobs = self._sample(weights, hidden[wanted.ravel()], state, last)
        guesses = jnp.take_along_axis(rows.history, last[:, 1:], 1)
        counts = jnp.minimum(drafts.count_accepted(guesses, tokens) + 1, rows.ends - rows.lengths)
        spoken = Spoken(tokens, jnp.where(speaks, counts, 0), logprobs)
        rows = _written(rows, tokens, speaks)
        state = state._replace(
            layers=layers, rows=rows._replace(lengths=rows.lengths + spoken.counts)
        )

        if last.shape[1] > 1:
            state = self._committed(weights, state, batch.row_slots, spoken.counts)
        if state.drafted is not None:
            newest = jnp.take_along_axis(wanted, (spoken.counts[:, None] - 1).clip(0), axis=1)
            state = self._followed(weights, state, hidden, batch, newest[:, 0], speaks)
        return state, spoken

    def forward(self, weights: Weights, state: State, batch: Batch) -> tuple[jax.Array, list[Any]]:
        """The last hidden states of the batch's tokens, and the layers' new states."""
        x, layers = weights.embed_tokens[_tokens(state.rows, batch, 0)], [*state.layers]
        for i, block in enumerate(weights.layers):
            x, layers[i] = self._run_block(block, x, layers[i], batch)
        return self.run.normed(x, weights.norm), layers

    def _run_block(self, *arguments: Any) -> tuple[jax.Array, Any]:
        return run_block(self.run, self.attention, *arguments)

    def _with_drafts(self, weights: Weights, state: State, speaks: jax.Array) -> State:
        rows, layers, count = state.rows, [*state.layers], self.shape.drafts
        if state.drafted is None:
            tokens = drafts.looked_up(rows, count)
        else:
            batch = Batch.of(jnp.where(speaks, rows.lengths - 1, -1)[:, None], rows.pages)
            inputs = weights, state.drafted, layers[-1], batch, count
            tokens, layers[-1] = drafts.predicted(self.run, self._run_block, *inputs)
        return state._replace(layers=layers, rows=_written(rows, tokens, speaks))

    def _sample(
        self, weights: Weights, hidden: jax.Array, state: State, last: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        """The tokens after the `last` positions, and their log-probabilities if wanted."""
        if self.method.is_greedy and not (self.method.has_penalties or self.logprobs):
            return weights._likeliest(self.run, hidden).reshape(last.shape), None
        scores = logits = weights._logits(hidden).reshape(*last.shape, -1)
        rows = state.rows
        if self.method.has_penalties:
            scores = sampling.penalized(logits, state.sampling, rows.history, rows.prompts, last)
        sample = functools.partial(sampling.sample, self.method)
        sample = jax.vmap(jax.vmap(sample, (0, None, None, 0)), (0, None, 0, 0))
        tokens = sample(scores, state.sampling, rows.seeds, last)
        if not self.logprobs:
            return tokens, None
        chosen = jnp.take_along_axis(logits, tokens[..., None], axis=2)[..., 0]
        return tokens, chosen - jax.nn.logsumexp(logits, axis=2)

    def _committed(self, weights: Weights, state: State, slots: Any, counts: Any) -> State:
        """Attention needs nothing, since later tokens overwrite a rejected draft's keys."""
        layers, dispatcher = [*state.layers], dispatcher_for(self.run)
        for i, block in enumerate(weights.layers):
            if layer := block.linear_attn:
                layers[i] = layer.commit(layers[i], slots, counts, dispatcher=dispatcher)
        return state._replace(layers=layers)

    def _followed(
        self, weights: Weights, state: State, hidden: Any, batch: Batch, newest: Any, speaks: Any
    ) -> State:
        """The MTP head sees every token. Its output for a row's `newest` gives the next drafts."""
        inputs = weights, hidden, _tokens(state.rows, batch, 1), state.layers[-1], batch
        out, cache = drafts.through_head(self.run, self._run_block, *inputs)
        drafted = jnp.where(speaks[:, None], out[newest], state.drafted)
        return state._replace(layers=[*state.layers[:-1], cache], drafted=drafted)


def _tokens(rows: Rows, batch: Batch, ahead: int) -> jax.Array:
    return rows.history[batch.slots, batch.positions + ahead]


def _written(rows: Rows, tokens: jax.Array, speaks: jax.Array) -> Rows:
    """With `tokens` after the settled ones."""
    slots = jnp.where(speaks, jnp.arange(len(speaks)), len(speaks))[:, None]
    places = rows.lengths[:, None] + jnp.arange(tokens.shape[1])
    return rows._replace(history=rows.history.at[slots, places].set(tokens, mode="drop"))
