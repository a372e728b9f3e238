"""The ways a checked call on tensors can run: a direct launch, or JAX itself through DLPack."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from interop import direct, dlpack, plugin
from jaxgdn import _backends, _debug, _operation
from jaxgdn._contracts import Args
from jaxgdn.torch import _views

Tensors = dict[str, torch.Tensor]
#: Takes the caller's tensors, and the addresses of those that are not None.
Route = Callable[[Sequence[torch.Tensor | None], list[int]], list[torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that has passed its checks. A route keeps all of it but the tensors."""

    operation: _operation.Operation
    backend: str
    deterministic: bool
    target: _backends.Target
    tensors: Tensors
    inputs: Args
    options: dict[str, Any]
    returns: Sequence[str]
    into: Sequence[str]
    #: From the caller's tensors to the operation's.
    adapt: Callable[[Sequence[torch.Tensor | None]], Tensors]

    def outputs(self, make: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        """New tensors of the types that the call returns."""
        types = {k: jax.ShapeDtypeStruct(v.shape, v.dtype) for k, v in self.inputs.items()}
        results = jax.eval_shape(self.function("xla"), types)
        device = next(iter(self.inputs.values())).device
        return [
            make(results[name].shape, dtype=getattr(torch, results[name].dtype.name), device=device)
            for name in self.returns
        ]

    def function(self, backend: str) -> Callable[[Any], Any]:
        options = tuple(self.options.items())
        return functools.partial(
            _operation.run, self.operation, backend, self.deterministic, options
        )


def route(call: Call) -> Route:
    if reason := _backends.hardware_obstacle(call.backend, call.target):
        raise ValueError(f"`backend` {call.backend!r} cannot run {call.operation.name}: {reason}")
    tensors, call = call.tensors, dataclasses.replace(call, tensors={})
    if "slots" in tensors and not tensors["slots"].numel():
        return lambda *_: call.outputs(torch.zeros)  # A CUDA graph can capture an empty batch.
    if call.backend.startswith("mosaic"):
        if not (reason := plugin.obstacle()):
            return _direct(call, tensors)
        _warn_slow(reason)
    return functools.partial(_through_dlpack, call)


def report_faults(call: Call) -> None:
    """Debug mode. Only the integer tensors come to the host."""
    x: dict[str, Any] = dict(call.inputs)
    x |= {k: kernel_input(call.tensors[k]).cpu().numpy() for k in x if x[k].dtype_name == "int32"}
    _debug.report(call.operation.faults, x, call.options)


def kernel_input(tensor: torch.Tensor) -> torch.Tensor:
    """A dense, aligned copy in a dtype that kernels take. A huge index stays out of range."""
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-1, 2**31 - 1)
    dtype = tensor.dtype if tensor.is_floating_point() else torch.int32
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def _direct(call: Call, tensors: Tensors) -> Route:
    types, copied = {}, []
    for name, arg in call.inputs.items():
        kind = None if tensors[name].dtype == torch.int64 else _views.describe(name, tensors[name])
        if kind is None and name in call.operation.updates:
            raise ValueError(
                f"`{arg.name}` is updated in place, so its slots must not overlap and must each "
                f"start on a multiple of {_views.VECTOR_BYTES} bytes; got strides {arg.strides} at "
                f"storage offset {tensors[name].storage_offset()}"
            )
        if kind is None:
            copied.append(name)
            kind = jax.ShapeDtypeStruct(
                arg.shape, "int32" if arg.dtype_name == "bool" else arg.dtype
            )
        types[name] = kind
    staged = [n for n in call.into if n in tensors and tensors[n].data_ptr() % _views.BOUNDARY]
    given = [name for name in tensors if name not in staged]
    device = next(iter(tensors.values())).device
    plan = direct.schedule(call.function(call.backend), types)
    program = direct.Program(plan, device, given, [*call.returns, *staged])
    mask = -_views.BOUNDARY
    if not copied and not staged:
        return lambda _, addresses: program([address & mask for address in addresses])

    def with_copies(tensors: Sequence[torch.Tensor | None], _: list[int]) -> list[torch.Tensor]:
        x = call.adapt(tensors)
        x |= {name: kernel_input(x[name]) for name in copied}
        results = program([x[name].data_ptr() & mask for name in given])
        for name, result in zip(staged, results[len(call.returns) :], strict=True):
            x[name].copy_(result)
        return results[: len(call.returns)]

    return with_copies


@torch.no_grad()
def _through_dlpack(call: Call, tensors: Sequence[Any], _: list[int]) -> list[torch.Tensor]:
    """JAX sees only the slots in use, so a pool of any size and stride is never copied whole."""
    x = call.adapt(tensors)
    inputs = {k: x[k] if x[k].is_floating_point() else kernel_input(x[k]) for k in call.inputs}
    updated = [name for name in call.operation.updates if name in x]
    if updated:
        slots, count = inputs["slots"], x[updated[0]].shape[0]
        live = (slots >= 0) & (slots < count)
        inputs |= {name: x[name][slots.clamp(0, count - 1)] for name in updated}
        rows = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
        inputs["slots"] = torch.where(live, rows, -1)
    results = dlpack.wrap(call.function(call.backend))(inputs)
    for name in updated:
        x[name][slots[live]] = results[name][live]
    for name in call.into:
        if name in x:
            x[name].copy_(results[name])
    return [results[name] for name in call.returns]


@functools.cache
def _warn_slow(reason: str) -> None:
    message = f"jaxgdn: calls go through DLPack, slowly and without CUDA graphs, because {reason}"
    warnings.warn(message, _backends.FallbackWarning, stacklevel=2)
