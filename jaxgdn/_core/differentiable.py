"""A pure operation, together with the one that finds its gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxgdn._core.operation import Operation


@dataclasses.dataclass(frozen=True, eq=False)
class Differentiable:
    """What a front end's `differentiable` runs, so that its library can differentiate the call."""

    #: Returns the outputs, and then what `backward` needs. That is None unless it `keeps` it.
    forward: Operation
    #: Takes the same operands, what was kept, and the outputs' gradients. It has the same options,
    #: but for `keeps`, and backends of the same names.
    backward: Operation
    output_count: int
    #: Takes the library's NumPy, the flat operands of `forward` and the results of `backward`.
    #: Gives each operand's gradient, in any float dtype, or None for an index or an absent one.
    gradients: Callable[[Any, Sequence[Any], Sequence[Any]], list[Any]]

    @property
    def name(self) -> str:
        """What a policy of `jax.checkpoint` knows the outputs by, and what is kept."""
        return self.backward.name.removesuffix("_backward")
