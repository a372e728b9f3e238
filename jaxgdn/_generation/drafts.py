"""Guesses each row's next tokens: with the MTP head, or by looking them up in its own history."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._generation.batch import Batch
from jaxgdn._generation.state import Rows
from jaxgdn._models.blocks import Run, Weights

#: A lookup compares up to this many of the last tokens.
MATCHED = 4
#: As `batch.run_block`, without its first two arguments.
RunBlock = Callable[..., tuple[jax.Array, Any]]


def looked_up(rows: Rows, count: int) -> jax.Array:
    """What followed the longest and latest earlier match of the last tokens."""
    history, last = rows.history, rows.lengths[:, None] - 1
    places = jnp.arange(history.shape[1])
    matches, score = places < last, jnp.zeros_like(history)
    for back in range(MATCHED):
        own = jnp.take_along_axis(history, last - back, axis=1)
        matches &= (jnp.roll(history, back, axis=1) == own) & (places >= back)
        score += matches
    best = jnp.where(places < last, score * len(places) + places, 0).argmax(axis=1)[:, None]
    period = (last - best).clip(1)  # A match that runs into the end goes on as it began.
    return jnp.take_along_axis(history, best + 1 + jnp.arange(count) % period, axis=1)


def predicted(
    run: Run,
    run_block: RunBlock,
    weights: Weights,
    hidden: jax.Array,
    cache: Any,
    batch: Batch,
    count: int,
) -> tuple[jax.Array, Any]:
    """`hidden` is the head's last output, and `batch` has each row's last token.

    For each draft after the first, the head takes its own output for the model's.
    """
    drafts = [weights._likeliest(run, hidden)]
    for i in range(count - 1):
        own = Batch.of(jnp.where(batch.rows < 0, -1, batch.rows + i), batch.table)
        hidden, cache = through_head(run, run_block, weights, hidden, drafts[-1], cache, own)
        drafts.append(weights._likeliest(run, hidden))
    return jnp.stack(drafts, axis=1), cache


def through_head(
    run: Run,
    run_block: RunBlock,
    weights: Weights,
    hidden: jax.Array,
    following: jax.Array,
    cache: Any,
    batch: Batch,
) -> tuple[jax.Array, Any]:
    """The MTP head on the batch's `hidden` states, and on the tokens `following` those."""
    drafter: Any = weights.mtp
    x = drafter.joined(run, hidden, weights.embed_tokens[following])
    x, cache = run_block(drafter.layers[0], x, cache, batch)
    return run.normed(x, drafter.norm), cache


def count_accepted(drafts: jax.Array, sampled: jax.Array) -> jax.Array:
    """The drafts of each row before the first that is not the `sampled` token."""
    return lax.cumprod((drafts == sampled[:, :-1]).astype(jnp.int32), axis=1).sum(axis=1)
