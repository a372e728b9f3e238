"""An operation: its contract and its backends, and how a JAX call goes through them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, contracts, debug
from jaxgdn._core.backends import INTERPRET, TRITON, XLA, Backend, Choice
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.rowwise import rowwise
from jaxgdn._core.shards import per_shard
from jaxgdn._core.signature import Field, Signature
from pallas_kernels.mosaic.target import Target, building
from pallas_kernels.spec import Device, InPlace

#: Every operation, by name.
OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """
    Args:
      contract: Declares the operands and options by its annotations. It gets descriptions of them
        that have the declared axes and dtypes, applies any further rules, and returns the types
        of the outputs.
      offered: The backends, fastest first.
      faults: Debug mode's checks of values. It gets the arguments by name: see `debug.report`.
      notes: Like `faults`, but after the call, for what the checks of later calls need.
    """

    def __init__(
        self,
        name: str,
        contract: Callable[..., tuple[Result | None, ...]],
        *offered: Backend,
        faults: Callable[..., None] | None = None,
        notes: Callable[..., None] | None = None,
    ) -> None:
        self.name, self.contract, self.faults, self.notes = name, contract, faults, notes
        self.signature, self.backends = Signature(contract), {x.name: x for x in offered}
        OPERATIONS.setdefault(name, self)

    def backend(self, name: Any) -> Backend:
        if not isinstance(name, str) or name not in self.backends:
            names = ", ".join(repr(known) for known in ("auto", *self.backends))
            raise ValueError(f"Unsupported `backend` {name!r} for {self.name}: use one of {names}")
        return self.backends[name]

    def family(self, backend: str) -> str:
        """The backend that goes with `backend` for the operations around this one."""
        return backend if backend == "auto" else self.backend(backend).family.name

    def choose(
        self, name: str, device: Device, deterministic: bool, flat: Sequence[Any] | None = None
    ) -> Choice:
        """Resolves a backend's name, or raises if it cannot run. No `flat` means usual shapes."""
        arguments = flat and self.signature.unflatten(flat) | {"device": device}

        def obstacle(x: Backend) -> str | None:
            return x.family.software_obstacle() or (x.obstacle(**arguments) if arguments else None)

        if name != "auto":
            named = self.backend(name)
            if deterministic and named.varies_because:
                raise ValueError(
                    f"{self.name} backend {name!r} is not supported with deterministic inference, "
                    f"because {named.varies_because}: "
                    f"use {self.name}={named.family.name!r} or 'auto'"
                )
            # A Mosaic kernel can be lowered for a GPU that this host does not have.
            absent = TRITON.hardware_obstacle(device) if named.family is TRITON else None
            self.refuse(name, obstacle(named) or absent)
            return Choice(name, "it was named")
        reasons: dict[str, None] = {}
        for x in self.backends.values():
            unsuited = x.suits and not (arguments and x.suits(**arguments))
            if x.family is INTERPRET or unsuited or (deterministic and x.varies_because):
                continue
            if not (reason := x.family.hardware_obstacle(device) or obstacle(x)):
                best = f"it is the fastest{' deterministic one' * deterministic} on {device.name}"
                return Choice(x.name, "; ".join(reasons) or best)
            reasons[reason] = None
        raise AssertionError("XLA serves every input")

    def refuse(self, backend: str, obstacle: str | None) -> None:
        """Raises if there is an obstacle to a named backend."""
        if obstacle:
            raise ValueError(f"`backend` {backend!r} cannot run {self.name}: {obstacle}")

    def options(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Checks the flat options, and makes them plain Python values."""
        fields = self.signature.fields[len(self.signature.operands) :]
        return tuple(map(contracts.option, fields, values))

    def check(self, args: Sequence[Arg | None], options: Sequence[Any]) -> tuple[Any, ...]:
        """Raises on wrong input, and returns the types of the outputs."""
        contracts.declared(self.signature.operands, args)
        return self.signature.call(self.contract, [*args, *options])

    def resolve(
        self,
        name: str,
        device: Device,
        deterministic: bool,
        args: Sequence[Arg | None],
        options: tuple[Any, ...],
    ) -> "Program":
        """For checked arguments."""
        choice = self.choose(name, device, deterministic, [*args, *options])
        if any(arg.size == 0 for arg in filter(None, args)):
            choice = Choice("xla", "there is nothing to launch")
        elif name == "auto" and choice.backend == "xla" and device.capability and self.has_kernels:
            because = f"which is slower, because {choice.reason}"
            backends.warn_once(f"{self.name} falls back to XLA, {because}")
        return Program(self, self.backends[choice.backend], device, bool(deterministic), options)

    @property
    def has_kernels(self) -> bool:
        return any(backend.family is not XLA for backend in self.backends.values())

    def __call__(
        self, *operands: Any, backend: str, deterministic: bool = False, **options: Any
    ) -> tuple[Any, ...]:
        """Runs on JAX arrays. Returns the outputs, and then each operand that holds an update."""
        fields, flat = self.signature.operands, self.signature.flatten(operands, options)
        arrays = [jnp.asarray(x) if isinstance(x, list | tuple) else x for x in flat[: len(fields)]]
        args = tuple(
            None if x is None and field.optional else Arg.of(field.name, x)
            for field, x in zip(fields, arrays, strict=True)
        )
        updated = [x for field, x in zip(fields, arrays, strict=True) if field.updated]
        device, settings = backends.device_of([*updated, *arrays][0]), flat[len(fields) :]
        program = _program(self, backend, device, deterministic, args, self.options(settings))
        if not any(isinstance(array, jax.core.Tracer) for array in arrays):
            self.refuse(backend, program.backend.family.hardware_obstacle(device))
        arrays = list(map(_as_kernels_take_it, fields, arrays))
        debug.report(self.faults, self.signature, arrays, program.options)
        outputs, new = run(program, arrays)
        newest = list(map(_newest, arrays, new))
        if (noted := debug.report(self.notes, self.signature, newest, program.options)) is not None:
            newest, _ = jax.lax.optimization_barrier((newest, noted))  # Before any later check.
        after = self.signature.unflatten([*newest, *settings])
        changed = [p.name for p in self.signature.parameters if any(x.updated for x in p.fields)]
        return *outputs, *(after[name] for name in changed)


class Program(NamedTuple):
    """All that decides what a checked call computes, besides its arrays."""

    operation: Operation
    backend: Backend
    device: Device
    deterministic: bool
    options: tuple[Any, ...]

    def apply(self, arrays: Sequence[Any], sizes: Any = None) -> tuple[Any, list[Any]]:
        """The outputs, and for each operand its new value or else None. See `Target.sizes`."""
        signature, implementation = self.operation.signature, self.backend.implementation
        pairs = zip(signature.operands, arrays, strict=True)
        cells = [InPlace(x) if field.updated and x is not None else x for field, x in pairs]
        with building(Target(self.device, self.backend.family is INTERPRET, sizes)):
            if self.deterministic and self.backend.rowwise:
                outputs = rowwise(signature, implementation, cells, self.options)
            else:
                outputs = signature.call(implementation, [*cells, *self.options])
        return outputs, [x.value if isinstance(x, InPlace) else None for x in cells]


@functools.lru_cache(maxsize=4096)
def _program(
    operation: Operation, backend: str, device: Device, deterministic: bool, args: Any, options: Any
) -> Program:
    operation.check(args, options)
    return operation.resolve(backend, device, deterministic, args, options)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def run(program: Program, arrays: list[Any]) -> tuple[Any, list[Any]]:
    return per_shard(program.apply, arrays)


def _as_kernels_take_it(field: Field, x: Any) -> Any:
    """Integers become int32. They are clipped first, because JAX would let a large one wrap."""
    if x is None or "int32" not in field.operand.dtypes or x.dtype == jnp.int32:
        return x
    if x.dtype != bool and x.dtype.itemsize >= 4:
        x = x.clip(max(jnp.iinfo(x.dtype).min, -1), x.dtype.type(2**31 - 1))
    return x.astype(jnp.int32)


def _newest(old: Any, new: Any) -> Any:
    return old if new is None else new
