"""Runs a JAX function that is only Mosaic kernels on torch's own memory and current stream.

The function is lowered once, and the kernels and the flow of buffers between them are read from
its StableHLO. A call then costs a few allocations and launches, and a CUDA graph can capture it.
"""

import ctypes
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from interop import plugin
from interop.clients import no_clients

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Buffers are numbered: the function's inputs, then those in `allocations`."""

    inputs: list[str]
    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    #: Each kernel's module, and its operands followed by its results.
    kernels: list[tuple[bytes, list[int]]]
    #: The buffer and shape of each result. An input that is updated in place keeps its number.
    results: dict[str, tuple[int, tuple[int, ...]]]


def schedule(function: Callable[[Any], Any], types: Mapping[str, Any]) -> Schedule:
    """`function` maps a dict to a dict, and each value of both is a pytree with one array."""
    with no_clients():
        traced = jax.jit(function, keep_unused=True).trace(dict(types))
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    block = module.body.operations[0].body.blocks[0]
    *operations, returned = block.operations
    numbers = {value: i for i, value in enumerate(block.arguments)}
    plan = Schedule(sorted(types), [], [], {})
    for op in operations:
        if op.operation.name == "stablehlo.reshape":
            numbers[op.results[0]] = numbers[op.operands[0]]
            continue
        if "mosaic_gpu" not in str(getattr(op, "call_target_name", "")):
            raise NotImplementedError(
                f"only Mosaic kernels can be launched, not {op.operation.name}"
            )
        for attribute in op.output_operand_aliases or ():
            alias = stablehlo.OutputOperandAlias(attribute)
            (index,) = alias.output_tuple_indices or [0]
            numbers[op.results[index]] = numbers[op.operands[alias.operand_index]]
        for result in op.results:
            if result not in numbers:
                numbers[result] = len(types) + len(plan.allocations)
                kind = ir.RankedTensorType(result.type)
                plan.allocations.append((tuple(kind.shape), _DTYPES[str(kind.element_type)]))
        kernel = op.attributes["mhlo.backend_config"]["module"].value_bytes
        plan.kernels.append((kernel, [numbers[value] for value in (*op.operands, *op.results)]))
    for name, value in zip(sorted(traced.out_info), returned.operands, strict=True):
        plan.results[name] = numbers[value], tuple(ir.RankedTensorType(value.type).shape)
    return plan


class Program:
    """A compiled schedule. It holds no state between calls, so threads may share it."""

    def __init__(
        self, plan: Schedule, device: torch.device, given: Sequence[str], returns: Sequence[str]
    ) -> None:
        """`given` names the inputs, and any results, whose addresses the caller will pass."""
        first = len(plan.inputs)
        position = {
            plan.inputs.index(name) if name in plan.inputs else plan.results[name][0]: i
            for i, name in enumerate(given)
        }
        shapes = dict(plan.results.values())
        self._allocations = []
        for number, (shape, dtype) in enumerate(plan.allocations, first):
            if number not in position:
                position[number] = len(position)
                self._allocations.append((shapes.get(number, shape), dtype))
        self._returns = [position[plan.results[name][0]] - len(given) for name in returns]
        self._device, self._index = device, device.index
        with torch.cuda.device(device):
            self._kernels = [
                (
                    plugin.load(module, device.index),
                    ctypes.c_void_p * len(buffers),
                    [position[b] for b in buffers],
                )
                for module, buffers in plan.kernels
            ]

    def __call__(self, addresses: list[int]) -> list[torch.Tensor]:
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._device):
                return self(addresses)
        plugin.bind_thread(self._index)
        new = [torch.empty(s, dtype=d, device=self._device) for s, d in self._allocations]
        addresses = addresses + [tensor.data_ptr() for tensor in new]
        # `torch.cuda.current_stream` builds an object, which costs more than the launch.
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        for launch, array, positions in self._kernels:
            launch(stream, array(*[addresses[i] for i in positions]))
        return [new[i] for i in self._returns]
