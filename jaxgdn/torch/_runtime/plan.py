"""The first step of a call on tensors: from their descriptions to what is to run. It is pure."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from interop.dlpack import ALIGNMENT, dtype_name
from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.operands import INT32_MAX
from jaxgdn._core.operation import Operation, Program
from jaxgdn._core.signature import Field
from pallas_kernels.spec import Device

#: Mosaic compiles for buffers that start on this boundary, and computes wrong addresses for any
#: other. So a kernel is given the boundary below a tensor, and the offset from there.
BOUNDARY = ALIGNMENT["cuda"]

Tensors = Sequence[Any]


class Plan(NamedTuple):
    program: Program
    #: One for each operand. A tensor may need a `view` to have its shape.
    args: Sequence[Arg | None]
    results: tuple[Result | None, ...]
    #: The caller's tensor for the first result, if it gives one.
    into: Arg | None

    @property
    def operands(self) -> list[tuple[int, Field, Arg]]:
        """Those that were given, each with its place."""
        pairs = zip(self.program.operation.signature.operands, self.args, strict=True)
        return [(i, field, arg) for i, (field, arg) in enumerate(pairs) if arg]

    @property
    def device(self) -> torch.device:
        return next(filter(None, self.args)).device

    @property
    def is_empty(self) -> bool:
        """Whether the batch has no rows."""
        rows = [arg for _, field, arg in self.operands if field.role == "slots"]
        rows += [arg for _, field, arg in self.operands if field.first_axis == "rows"]
        return not [*rows, self.operands[0][2]][0].size

    def allocate(self, make: Any) -> list[Any]:
        return allocate(self.results[bool(self.into) :], self.device, make)

    def viewed(self, tensors: Tensors) -> list[Any]:
        pairs = zip(self.args, tensors, strict=False)
        return [arg and (x if x.shape == arg.shape else x.view(arg.shape)) for arg, x in pairs]


def check(
    operation: Operation, args: Sequence[Arg | None], into: Arg | None, options: tuple[Any, ...]
) -> tuple[Result | None, ...]:
    """Raises on wrong input, and returns the types of the outputs. Sizes may be symbolic."""
    contracts.same_device([*args, into])
    results = operation.check(args, options)
    written = [
        x for field, x in zip(operation.signature.operands, args, strict=True) if field.updated
    ]
    for x in filter(None, [*written, into]):
        shared = any(
            step == 0 and size > 1 for size, step in zip(x.shape, x.strides or (), strict=True)
        )
        message = (
            f"`{x.name}` is written, so it must not be an expanded view; got strides {x.strides}"
        )
        contracts.require(not (shared and x.size), message)
    return results


def plan(
    operation: Operation,
    args: Sequence[Arg | None],
    into: Arg | None,
    options: tuple[Any, ...],
    backend: BackendName,
    deterministic: bool,
) -> Plan:
    """Checks a call, and resolves its backend."""
    results, device = (
        check(operation, args, into, options),
        device_of(next(filter(None, args)).device),
    )
    program = operation.resolve(backend, device, deterministic, args, options, from_torch=True)
    operation.refuse(backend, program.backend.hardware_obstacle(device))
    return Plan(program, args, results, into)


def allocate(results: Sequence[Result | None], device: torch.device, make: Any) -> list[Any]:
    return [x and make(x.shape, dtype=getattr(torch, x.dtype_name), device=device) for x in results]


def describe(name: str, array: Any) -> Arg:
    """What the contracts see of a tensor."""
    if not isinstance(array, torch.Tensor):
        raise TypeError(f"`{name}` must be a torch tensor, got {type(array).__name__}")
    return Arg(name, tuple(array.shape), dtype_name(array.dtype), array.stride(), array.device)


@functools.cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device(device.type)
    gpu = torch.cuda.get_device_properties(device)
    sizes = gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    return backends.emulated(Device(gpu.name, (gpu.major, gpu.minor), *sizes))


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A dense, aligned copy in a dtype that kernels take. A huge index stays out of range."""
    dtype = tensor.dtype if tensor.is_floating_point() else torch.int32
    if dtype != tensor.dtype and tensor.element_size() >= 4:
        tensor = tensor.long().clamp(-1, INT32_MAX)
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
