"""From logits to tokens.

A token's noise depends only on its sequence's seed and on its position. A draft is accepted if it
is the token that was sampled, so drafts change neither greedy tokens nor the distribution.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._generation.settings import Sampling

#: The vocabulary is searched in blocks of this many, because a sort of all of it is slow.
BLOCK = 128


class Method(NamedTuple):
    """What is compiled in of a `Sampling`. Its numbers are data."""

    is_greedy: bool
    #: How many of the likeliest tokens are ranked, or zero if nothing is cut off.
    ranked: int
    has_penalties: bool

    @classmethod
    def of(cls, sampling: Sampling, words: int) -> "Method":
        ranked = min(sampling.top_k, words) or words * (sampling.top_p < 1)
        has_penalties = (sampling.presence_penalty, sampling.repetition_penalty) != (0, 1)
        return cls(not sampling.temperature, ranked * bool(sampling.temperature), has_penalties)


def penalized(
    logits: jax.Array, sampling: Sampling, history: jax.Array, prompts: jax.Array, last: jax.Array
) -> jax.Array:
    """`logits` [rows, n, words] follow the `last` [rows, n] positions of each row's `history`.

    Presence counts what was generated after the `prompts`, and repetition counts those too.
    """
    (rows, length), words = history.shape, logits.shape[-1]
    places = jnp.arange(length)

    def occurs(start: jax.Array | int) -> jax.Array:
        counted = jnp.where((places >= start) & (places <= last[:, -1:]), history, words)
        firsts = jnp.full((rows, words), length).at[jnp.arange(rows)[:, None], counted]
        return firsts.min(places, mode="drop")[:, None] <= last[..., None]

    factor = jnp.where(occurs(0), sampling.repetition_penalty, 1)
    logits = jnp.where(logits < 0, logits * factor, logits / factor)
    return logits - occurs(prompts[:, None]) * sampling.presence_penalty


def sample(
    method: Method, logits: jax.Array, sampling: Sampling, seed: jax.Array, position: jax.Array
) -> jax.Array:
    """One token. The `seed` is two words."""
    if method.is_greedy:
        return logits.argmax().astype(jnp.int32)
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    logits, ids = _best(logits, method.ranked) if method.ranked else (logits, None)
    logits = (logits - logits.max()) / sampling.temperature
    if ids is not None:
        shares = jax.nn.softmax(logits)
        is_kept = (shares.cumsum() - shares < sampling.top_p) | (sampling.top_p == 1)
        logits = jnp.where(is_kept, logits, -jnp.inf)
    chosen = jax.random.categorical(key, logits).astype(jnp.int32)
    return chosen if ids is None else ids[chosen]


def _best(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`. The best `count` lie in the `count` blocks that have the best peaks."""
    if 2 * count * BLOCK > len(logits):
        return lax.top_k(logits, count)
    padded = jnp.pad(logits, (0, -len(logits) % BLOCK), constant_values=-jnp.inf)
    blocks = lax.top_k(padded.reshape(-1, BLOCK).max(axis=1), count)[1]
    values, places = lax.top_k(padded.reshape(-1, BLOCK)[blocks].ravel(), count)
    ids = blocks[places // BLOCK] * BLOCK + places % BLOCK
    return values, ids.clip(max=len(logits) - 1)
