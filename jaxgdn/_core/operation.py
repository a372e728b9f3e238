"""An operation: its contract and its backends, and how a JAX call goes through them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from interop import plugin
from jaxgdn._core import backends, contracts, debug, transforms
from jaxgdn._core.backends import TRITON, XLA, Backend, Choice
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.meshes import on_mesh
from jaxgdn._core.operands import as_array, as_kernels_take_it, through_refs
from jaxgdn._core.shards import per_shard
from jaxgdn._core.signature import Signature
from jaxgdn._ops.recurrent.rowwise import rowwise
from pallas_kernels.mosaic.compat import lowering_for
from pallas_kernels.mosaic.target import Target, building
from pallas_kernels.spec import Device, InPlace

#: Every operation, by name.
OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """What a public function runs, from JAX or from torch.

    Args:
      contract: Declares the operands and options by its annotations. It gets descriptions of them
        that have the declared axes and dtypes, applies any further rules, and returns the types
        of the outputs.
      offered: The backends, fastest first.
      faults: The checks of its indices' values.
      notes: Like `faults`, but after the call, for what the checks of later calls need.
    """

    def __init__(
        self,
        name: str,
        contract: Callable[..., tuple[Result | None, ...]],
        *offered: Backend,
        faults: Sequence[debug.Check] = (),
        notes: Sequence[debug.Check] = (),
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
        self,
        name: str,
        device: Device,
        deterministic: bool,
        flat: Sequence[Any] | None = None,
        *,
        from_torch: bool = False,
    ) -> Choice:
        """Resolves a backend's name, or raises if it cannot run. No `flat` means usual shapes."""
        arguments = flat and self.signature.unflatten(flat)

        def obstacle(x: Backend) -> str | None:
            missing = x.family.software_obstacle(from_torch)
            return missing or (
                x.obstacle(**arguments, device=x.built_for(device)) if arguments else None
            )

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
            unsuited = x.suits and not (arguments and x.suits(**arguments, device=device))
            if x.family.interprets or unsuited or (deterministic and x.varies_because):
                continue
            if not (reason := x.hardware_obstacle(device) or obstacle(x)):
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
        *,
        from_torch: bool = False,
    ) -> "Program":
        """For checked arguments."""
        choice = self.choose(name, device, deterministic, [*args, *options], from_torch=from_torch)
        # Sequences without tokens still change their slots, which from torch a kernel can do.
        pairs = zip(self.signature.operands, args, strict=True)
        shapes = [x.shape[from_torch and f.first_axis == "tokens" :] for f, x in pairs if x]
        if any(0 in shape for shape in shapes):
            choice = Choice("xla", "there is nothing to launch")
        elif name == "auto" and choice.backend == "xla" and device.capability and self.has_kernels:
            backends.warn_of_xla(self.name, choice.reason)
        chosen = self.backends[choice.backend]
        if chosen.family.kernels:
            backends.warn_if_untried(device)
        return Program(self, chosen, device, bool(deterministic), options)

    @property
    def has_kernels(self) -> bool:
        return any(backend.family is not XLA for backend in self.backends.values())

    def __call__(
        self, *operands: Any, backend: str, deterministic: bool = False, **options: Any
    ) -> tuple[Any, ...]:
        """Runs on JAX arrays. Returns the outputs, and then each operand that holds an update."""
        flat = self.signature.flatten(operands, options)
        program, arrays, traced = self._prepare(flat, backend, deterministic)
        debug.report(self.faults, self.signature, arrays, program.options)
        auto = backend == "auto"
        outputs, new = _run_traced(program, auto, arrays) if traced else run(program, arrays)
        if program.backend.family.interprets:
            # Its callbacks call JAX, and would deadlock with the caller's next dispatch.
            jax.effects_barrier()
        newest = list(map(_newest, arrays, new))
        noted = debug.report(self.notes, self.signature, newest, program.options)
        if noted is not None:  # It must come before any later check.
            _, tied = through_refs(lambda x: jax.lax.optimization_barrier((noted, x)), newest)
            newest = list(map(_newest, newest, tied))
        after = self.signature.unflatten([*newest, *program.options])
        return *outputs, *(after[name] for name in self.signature.updated)

    def validate(
        self, *operands: Any, backend: str, deterministic: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Raises what an eager call would, for a caller that has something to write before it.

        Returns the arguments by name, as backends take them.
        """
        flat = self.signature.flatten(operands, options)
        program, arrays, traced = self._prepare(flat, backend, deterministic)
        if not (traced and debug.is_enabled()):
            debug.report(self.faults, self.signature, arrays, program.options)
        return self.signature.unflatten([*arrays, *program.options])

    def _prepare(
        self, flat: list[Any], backend: str, deterministic: bool
    ) -> tuple["Program", list[Any], bool]:
        """What a JAX call runs, its arrays as backends take them, and whether it is traced."""
        fields = self.signature.operands
        arrays = list(map(as_array, fields, flat))
        args = tuple(self.signature.describe(arrays, Arg.of))
        updated = [x for field, x in zip(fields, arrays, strict=True) if field.updated]
        traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
        # JAX runs an eager call where its committed arrays are.
        placed = None if traced else next(filter(backends.is_committed, arrays), None)
        first = [*updated, *arrays][0] if placed is None else placed
        device, options = backends.device_of(first), self.options(flat[len(fields) :])
        program = _program(self, backend, device, deterministic, args, options)
        if not traced:
            self.refuse(backend, program.backend.hardware_obstacle(device))
        return program, list(map(as_kernels_take_it, fields, arrays)), traced


class Program(NamedTuple):
    """All that decides what a checked call computes, besides its arrays."""

    operation: Operation
    backend: Backend
    device: Device
    deterministic: bool
    options: tuple[Any, ...]

    @property
    def built_for(self) -> Device:
        return self.backend.built_for(self.device)

    def lowering(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to lower it."""
        if not self.backend.family.launches_mosaic:
            return contextlib.nullcontext()
        plugin.speed_up_lowering()
        return lowering_for(self.built_for.capability)

    def apply(self, arrays: Sequence[Any], sizes: Any = None) -> tuple[Any, list[Any]]:
        """The outputs, and for each operand its new value or else None. See `Target.sizes`."""
        signature, implementation = self.operation.signature, self.backend.implementation
        pairs = zip(signature.operands, arrays, strict=True)
        cells = [InPlace(x) if field.updated and x is not None else x for field, x in pairs]
        given = zip(signature.operands, arrays, strict=True) if sizes is not None else ()
        pools = {f.first_axis: x.shape[0] for f, x in given if f.is_pool and x is not None}
        interprets = self.backend.family.interprets
        with building(Target(self.built_for, interprets, sizes, tuple(pools.values()))):
            if self.deterministic and self.backend.rowwise:
                outputs = rowwise(signature, implementation, cells, self.options)
            else:
                outputs = signature.call(implementation, [*cells, *self.options])
        return outputs, [x.value if isinstance(x, InPlace) else None for x in cells]

    def result_types(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return self.operation.check(self.operation.signature.describe(arrays, Arg.of), self.options)

    def stage(self, auto: bool, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        """`apply`, for tracers. `auto` says whether the caller left the backend open."""
        name, xla = self.operation.name, self.operation.backends["xla"]
        if self.backend.family is not XLA:
            reference = self._replace(backend=xla).apply if auto else None
            return transforms.kernel(name, self.apply, reference, arrays, self.lowering)
        if auto and self.operation.has_kernels and not self.device.capability:
            return transforms.for_want_of_a_gpu(name, self.apply, arrays)
        return self.apply(arrays)


@functools.lru_cache(maxsize=4096)
def _program(
    operation: Operation, backend: str, device: Device, deterministic: bool, args: Any, options: Any
) -> Program:
    operation.check(args, options)
    return operation.resolve(backend, device, deterministic, args, options)


def run(program: Program, arrays: list[Any]) -> tuple[Any, list[Any]]:
    """On arrays that are not traced."""
    with program.lowering():
        return _run(program, arrays)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run(program: Program, arrays: list[Any]) -> tuple[Any, list[Any]]:
    return _in_context(program, program.apply, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run_traced(program: Program, auto: bool, arrays: list[Any]) -> tuple[Any, list[Any]]:
    return _in_context(program, functools.partial(program.stage, auto), arrays)


def _in_context(program: Program, apply: Any, arrays: list[Any]) -> tuple[Any, list[Any]]:
    """Brings the caller's refs and shardings down to plain arrays on one device."""
    fields, local = program.operation.signature.operands, functools.partial(per_shard, apply)
    return through_refs(functools.partial(on_mesh, fields, program.result_types, local), arrays)


def _newest(old: Any, new: Any) -> Any:
    return old if new is None else new
