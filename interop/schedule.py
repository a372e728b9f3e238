"""Reads a JAX function that is only Mosaic kernels: its kernels, and the buffers between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxlib.mlir.dialects import stablehlo

from interop.jax_private import no_clients


class Schedule(NamedTuple):
    """Buffers are numbered: the function's inputs, and then each kernel's new outputs in turn."""

    #: Each kernel's module, and its operands followed by its results.
    kernels: list[tuple[bytes, list[int]]]
    #: An input that is updated in place keeps its number.
    results: list[int]


def schedule(function: Callable[[Any], Any], types: Any) -> Schedule:
    """`function` maps one pytree to another. Inputs and results count in the order of leaves."""
    with no_clients():
        traced = jax.jit(function, keep_unused=True).trace(types)
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    block = module.body.operations[0].body.blocks[0]
    *operations, returned = block.operations
    numbers, kernels = {value: i for i, value in enumerate(block.arguments)}, []
    for op in operations:
        if op.operation.name == "stablehlo.reshape":
            numbers[op.results[0]] = numbers[op.operands[0]]
            continue
        if "mosaic_gpu" not in str(getattr(op, "call_target_name", "")):
            raise NotImplementedError(f"only Mosaic kernels can be launched, not {op.name}")
        for attribute in op.output_operand_aliases or ():
            alias = stablehlo.OutputOperandAlias(attribute)
            (index,) = alias.output_tuple_indices or [0]
            numbers[op.results[index]] = numbers[op.operands[alias.operand_index]]
        for result in op.results:
            numbers.setdefault(result, max(numbers.values()) + 1)
        kernel = op.attributes["mhlo.backend_config"]["module"].value_bytes
        kernels.append((kernel, [numbers[value] for value in (*op.operands, *op.results)]))
    return Schedule(kernels, [numbers[value] for value in returned.operands])
