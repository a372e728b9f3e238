"""A call on tensors that has passed its checks, as the routes that run it see it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

from interop.clients import no_clients
from jaxgdn import _debug, _operation
from jaxgdn._backends import Target
from jaxgdn._contracts import Args
from pallas_kernels.launch import round_up

Tensors = dict[str, torch.Tensor]
#: Takes the caller's tensors, and the addresses of those that are not None.
Route = Callable[[Sequence[torch.Tensor | None], list[int]], list[torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Lets one kernel serve all token counts up to a power of two, with no padding copied.

    The kernel is compiled for that capacity, and is told how many tokens there are.
    """

    #: The inputs whose first axis is a multiple of the tokens. That of the first is the tokens.
    names: tuple[str, ...]
    least: int = 1
    #: Counts up to here get a kernel of their own.
    exact_up_to: int = 0
    #: Capacities are at most this far apart, which bounds the memory that they waste.
    widest: int = 2**31
    #: The rows of the outputs that are not such a multiple, from the tokens and the inputs.
    rows: Mapping[str, Callable[[int, Args], int | None]] = dataclasses.field(default_factory=dict)

    def capacity(self, tokens: int) -> int:
        if tokens <= self.exact_up_to:
            return tokens
        power = max(self.least, 1 << (tokens - 1).bit_length())
        return min(power, round_up(tokens, self.widest))


@dataclasses.dataclass(frozen=True)
class Call:
    """It holds no tensor, so a route may keep it."""

    operation: _operation.Operation
    backend: str
    deterministic: bool
    target: Target
    inputs: Args
    options: dict[str, Any]
    returns: Sequence[str]
    into: Sequence[str]
    buckets: Buckets | None
    #: From the caller's tensors to the operation's.
    adapt: Callable[[Sequence[torch.Tensor | None]], Tensors]

    def function(self, backend: str) -> Callable[[Any], Any]:
        options = tuple(self.options.items())
        return functools.partial(
            _operation.run, self.operation, backend, self.deterministic, options
        )

    @functools.cached_property
    def _result_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        types = {k: jax.ShapeDtypeStruct(v.shape, v.dtype) for k, v in self.inputs.items()}
        with no_clients():
            return jax.eval_shape(self.function("xla"), types)

    def outputs(self, make: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        """New tensors of the types that the call returns."""
        results, device = self._result_types, next(iter(self.inputs.values())).device
        return [
            make(results[name].shape, dtype=getattr(torch, results[name].dtype.name), device=device)
            for name in self.returns
        ]

    def report_faults(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """Debug mode. Only the integer tensors come to the host."""
        given = self.adapt(tensors)
        indices = [name for name, arg in self.inputs.items() if arg.dtype_name == "int32"]
        values = {name: dense_copy(given[name]).cpu().numpy() for name in indices}
        _debug.report(self.operation.faults, {**self.inputs, **values}, self.options)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A dense, aligned copy in a dtype that kernels take. A huge index stays out of range."""
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-1, 2**31 - 1)
    dtype = tensor.dtype if tensor.is_floating_point() else torch.int32
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
