"""Runs an operation on JAX arrays."""

import functools
from typing import Any

import jax

from jaxgdn._core import backends, debug, meshes, shards, transforms
from jaxgdn._core.backends import XLA, BackendName
from jaxgdn._core.contracts import Arg
from jaxgdn._core.operands import as_array, as_int32, newest, value_of
from jaxgdn._core.operation import Operation, Program
from pallas_kernels.spec import Device


def run(
    operation: Operation,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """Returns the outputs, and then each operand that holds an update."""
    signature = operation.signature
    program, arrays, traced = prepare(operation, operands, options, backend, deterministic)
    debug.report(operation.faults, signature, arrays, program.options)
    with program.lowering():
        outputs, new = stage(program, traced, backend == "auto", arrays)
    if program.backend.family.interprets:
        # Its callbacks call JAX, and would deadlock with the caller's next dispatch.
        jax.effects_barrier()
    arrays = list(map(newest, arrays, new))
    noted = debug.report(operation.notes, signature, arrays, program.options)
    if noted is not None:  # It must come before any later check.
        _, tied = jax.lax.optimization_barrier((noted, list(map(value_of, arrays))))
        arrays = list(map(newest, arrays, tied))
    after, _ = signature.arguments([*arrays, *program.options])
    return *outputs, *(after[i] for i in signature.updated)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 4), inline=True)
def stage(
    program: Program, traced: bool, auto: bool, given: list[Any], is_divided: bool = False
) -> tuple[Any, list[Any]]:
    """`Program.apply`, with the caller's refs and shardings brought down to plain arrays.

    Under a caller's trace the platform and the transforms are still unknown. If the caller left
    the backend to `auto`, the reference may then stand in for a kernel.
    """
    operation, values = program.operation, list(map(value_of, given))
    if not is_divided and (mesh := meshes.explicit_mesh(values)):
        fields, shard = (
            operation.signature.operands,
            functools.partial(stage, program, traced, auto),
        )
        outputs, new = meshes.on_mesh(mesh, fields, program.result_types, shard, values)
        return outputs, list(map(_into_ref, given, new))
    arrays, axes = shards.enter(values)
    if traced and program.backend.family is not XLA:
        kernel = jax.make_jaxpr(program.apply, return_shape=True)(arrays)
        reference = program._replace(backend=operation.backends["xla"]).apply if auto else None
        results = transforms.kernel(operation.name, kernel, reference, arrays, program.lowering)
    else:
        results = program.apply(arrays)
        if traced and auto and operation.has_kernels and not program.device.capability:
            results = transforms.for_want_of_a_gpu(operation.name, results)
    outputs, new = shards.leave(results, axes)
    return outputs, list(map(_into_ref, given, new))


def validate(
    operation: Operation,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    **options: Any,
) -> None:
    """Raises what an eager call would, for a caller that has something to write before it."""
    program, arrays, traced = prepare(operation, operands, options, backend, deterministic)
    if not (traced and debug.is_enabled()):
        debug.report(operation.faults, operation.signature, arrays, program.options)


def prepare(
    operation: Operation, operands: Any, options: Any, backend: BackendName, deterministic: bool
) -> tuple[Program, list[Any], bool]:
    """What a call runs, its arrays as backends take them, and whether it is traced."""
    fields, flat = operation.signature.operands, operation.signature.flatten(operands, options)
    kinds = [field.operand.dtypes for field in fields]
    arrays = [as_array(x, indices="float32" not in y) for x, y in zip(flat, kinds, strict=False)]
    args = tuple(operation.signature.describe(arrays, Arg.of))
    updated = [x for field, x in zip(fields, arrays, strict=True) if field.updated]
    traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    # JAX runs an eager call where its committed arrays are.
    placed = None if traced else next(filter(backends.is_committed, arrays), None)
    device = backends.device_of([*updated, *arrays][0] if placed is None else placed)
    settings = operation.options(flat[len(fields) :])
    program = _program(operation, backend, device, deterministic, args, settings)
    if not traced:
        operation.refuse(backend, program.backend.hardware_obstacle(device))
    arrays = [as_int32(x) if "int32" in y else x for x, y in zip(arrays, kinds, strict=True)]
    return program, arrays, traced


def program_of(
    operation: Operation,
    backend: str,
    device: Device,
    deterministic: bool,
    arrays: list[Any],
    options: tuple[Any, ...],
) -> Program:
    """What a call runs, for flat arrays and checked options."""
    args = tuple(operation.signature.describe(arrays, Arg.of))
    return _program(operation, backend, device, deterministic, args, options)


@functools.lru_cache(maxsize=4096)
def _program(
    operation: Operation, backend: str, device: Device, deterministic: bool, args: Any, options: Any
) -> Program:
    operation.check(args, options)
    return operation.resolve(backend, device, deterministic, args, options)


def _into_ref(old: Any, new: Any) -> Any:
    """`new`, or None once a ref has taken it. A jitted function cannot return a ref."""
    held = newest(old, new)
    return None if isinstance(held, jax.Ref) else new
