"""A block's unit of work."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.words import read_words, write_words
from pallas_kernels.prefill.problem import Batch, Problem, Sequence, Span

#: Of a job in shared memory.
JOB_WORDS = 16


class Crew(NamedTuple):
    """The blocks that share a head of a long sequence. Some prepare its steps for the others."""

    #: The blocks that prepare, in turn, and those that advance. A job without a crew has none.
    senders: Any
    receivers: Any
    #: Its places in the `Relay`, of which it has 2 to the power of `place_bits`.
    first_place: Any
    place_bits: Any


class Job(NamedTuple):
    """Takes `bands` bands of a head, from `band` on, through the steps from `step` up to `stop`.

    A crew's sender has no bands. Any other job without them says that no more will come.
    """

    head: jax.Array
    band: jax.Array
    bands: jax.Array
    step: jax.Array
    stop: jax.Array
    crew: Crew
    sequence: Sequence

    @classmethod
    def read(cls, words: Ref, saves: bool) -> "Job":
        head, band, bands, step, stop, *rest = read_words(words)
        crew, sequence = Crew(*rest[:4]), Sequence(*rest[4 : None if saves else -2])
        return cls(head, band, bands, step, stop, crew, sequence)

    def write(self, words: Ref) -> None:
        write_words(words, jax.tree.leaves(self))

    @property
    def sends(self) -> jax.Array:
        return (self.bands == 0) & (self.crew.senders > 0)

    @property
    def receives(self) -> jax.Array:
        return (self.bands > 0) & (self.crew.senders > 0)

    @property
    def is_over(self) -> jax.Array:
        return self.bands + self.crew.senders == 0

    @property
    def stride(self) -> jax.Array:
        return jnp.where(self.sends, self.crew.senders, 1)

    @property
    def steps(self) -> jax.Array:
        return lax.div(self.stop - self.step + self.stride - 1, self.stride)

    def span(self, problem: Problem, batch: Batch) -> Span:
        """The tokens of its first step, if it has one."""
        step = self.sequence.steps - 1 - self.step if problem.last_first else self.step
        first, length = self.sequence.step(step)
        length = jnp.where(self.step < self.stop, length, 0)
        return Span(problem, batch.tokens, self.head, first, length)
