"""An operation: its contract and its backends, and the program that a checked call runs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from interop.jax_private import lowering_for
from jaxgdn._core import backends, contracts, debug
from jaxgdn._core.backends import TRITON, XLA, Backend, BackendName, Choice
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.signature import Signature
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
        assert OPERATIONS.setdefault(name, self) is self, f"two operations are named {name}"

    def backend(self, name: Any) -> Backend:
        if not isinstance(name, str) or name not in self.backends:
            names = ", ".join(repr(known) for known in ("auto", *self.backends))
            raise ValueError(f"Unsupported `backend` {name!r} for {self.name}: use one of {names}")
        return self.backends[name]

    def family(self, backend: BackendName) -> BackendName:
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
            missing = x.software_obstacle(from_torch)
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
            return Choice(named.name, "it was named")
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
            if self.deterministic and (other_way := self.backend.deterministically):
                outputs = other_way(signature, implementation, cells, self.options)
            else:
                operands, options = signature.arguments([*cells, *self.options])
                outputs = implementation(*operands, **options)
        return outputs, [x.value if isinstance(x, InPlace) else None for x in cells]

    def result_types(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return self.operation.check(self.operation.signature.describe(arrays, Arg.of), self.options)
