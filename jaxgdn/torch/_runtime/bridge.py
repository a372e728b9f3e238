"""Makes an operation callable on tensors: planned once for each signature, then launched."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.graph import increment_version

from interop import gradients
from interop.dlpack import dtype_name
from jaxgdn._core import debug
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg
from jaxgdn._core.operation import Operation
from jaxgdn.torch._runtime import plan, rehearsal, routes
from jaxgdn.torch._runtime.plan import BOUNDARY, Plan, Tensors, dense_copy, describe
from jaxgdn.torch._runtime.recall import Recall

_REAL = {torch.Tensor, torch.nn.Parameter, type(None)}


class Bridge:
    """Takes an operation's arguments as tensors, updates them in place, and returns its outputs.

    Under `torch.compile` it is the custom op `jaxgdn::<name>`. An eager call skips torch's
    dispatcher, which would cost more than all the rest.

    Args:
      into: The name of one more tensor, `out` in a call, that receives the first output.
      labels: The caller's names for operands, where they differ.
      adapt: Another library's rules, applied first. It gets descriptions of the tensors by name,
        and may return new ones for some: views that start at the same address.
      pads: Whether padding may be added to its tokens and rows on the way through JAX.
    """

    def __init__(
        self,
        operation: Operation,
        name: str = "",
        *,
        into: str = "",
        labels: Mapping[str, str] | None = None,
        adapt: Callable[..., Mapping[str, Any]] = lambda **_: {},
        pads: bool = True,
    ) -> None:
        self.operation, self.signature, self.adapt = operation, operation.signature, adapt
        self.into, self.operand_count = into, len(self.signature.operands)
        fields = self.signature.operands
        self.names = [(labels or {}).get(x.name, x.name) for x in fields] + [into] * bool(into)
        self._written = [i for i, x in enumerate(fields) if x.updated] + [len(fields)] * bool(into)
        self._plans, self._pads = Recall(self._build), pads

        parameters = [
            f"Tensor{f'({x.name}!)' * x.updated}{'?' * x.optional} {x.name}" for x in fields
        ]
        parameters += ["Tensor(out!) out"] * bool(into)
        for x in self.signature.fields[len(fields) :]:
            parameters.append(f"{x.kind.__name__}{'?' * x.optional} {x.name}")
        results = ", ".join(["Tensor"] * (self.signature.result_count - bool(into)))
        self.custom_op = torch.library.custom_op(
            f"jaxgdn::{name or operation.name}",
            lambda *args: _as_a_custom_op(self._run(*self._parts(args)), args),
            mutates_args=[x.name for x in fields if x.updated] + ["out"] * bool(into),
            schema=f"({', '.join(parameters)}, str backend, bool deterministic) -> ({results})",
        )
        self.custom_op.register_fake(self._fake)

    def __call__(
        self,
        *operands: Any,
        backend: BackendName,
        deterministic: bool = False,
        out: Any = None,
        **options: Any,
    ) -> Sequence[Any]:
        return self.run(operands, options, backend, deterministic, out)

    def run(
        self, operands: Any, options: Any, backend: str, deterministic: bool, out: Any = None
    ) -> Sequence[Any]:
        flat, count = self.signature.flatten(operands, options), self.operand_count
        tensors, settings = flat[:count], (*flat[count:], backend, deterministic)
        if self.into:
            tensors.append(out)
        return self.call(tensors, settings)

    def call(self, tensors: Tensors, settings: tuple[Any, ...]) -> Sequence[Any]:
        """Takes the flat operands, and the flat options with `backend` and `deterministic`."""
        if sources := gradients.tracked(tensors):
            return self._tracked(tensors, settings, sources)
        return (self._traced if is_traced(tensors) else self._run)(tensors, settings)

    def _tracked(self, tensors: Tensors, settings: tuple[Any, ...], sources: Any) -> Sequence[Any]:
        """What is written gets its mark first, because autograd may refuse that write."""
        if torch.compiler.is_compiling() or not rehearsal.CURRENT.get():
            gradients.mark([tensors[i] for i in self._written], sources)
        results = (self._traced if is_traced(tensors) else self._run)(tensors, settings)
        # Autograd refuses to mark a view that was made under `no_grad`.
        results = [x if x is None else x.detach() for x in results]
        gradients.mark(results, sources)
        return results

    def _traced(self, tensors: Tensors, settings: tuple[Any, ...]) -> Sequence[Any]:
        tensors = [x.detach() if getattr(x, "requires_grad", False) else x for x in tensors]
        results = self.custom_op(*tensors, *settings)
        return [results] if isinstance(results, torch.Tensor) else results or []

    def validate(self, operands: Any, options: Any, backend: str, deterministic: bool) -> None:
        """Raises what the call would, for a caller that has something to write before it."""
        flat = self.signature.flatten(operands, options)
        tensors, settings = self._parts((*flat, backend, deterministic))
        if not is_traced(tensors) and not rehearsal.CURRENT.get():
            self._prepare(tensors, settings)

    def _parts(self, args: tuple[Any, ...]) -> tuple[Tensors, tuple[Any, ...]]:
        return args[: len(self.names)], args[len(self.names) :]

    def _fake(self, *args: Any) -> Any:
        """No backend is chosen, because that would tie a compiled graph to these sizes."""
        results = plan.check(self.operation, *self._describe(*self._parts(args)))
        made = plan.allocate(results[bool(self.into) :], args[0].device, torch.empty)
        return _as_a_custom_op(made, args)

    def _run(self, tensors: Tensors, settings: tuple[Any, ...]) -> list[Any]:
        if pretence := rehearsal.CURRENT.get():
            return self._rehearse(pretence, tensors, settings)
        planned, route, addresses = self._prepare(tensors, settings)
        results = route()(tensors, addresses)
        # A backward pass that has saved one of these must know that it has changed.
        increment_version([x for i in self._written if (x := tensors[i]) is not None])
        if self.operation.notes:
            _report(self.operation.notes, planned, tensors)
        return results

    def _rehearse(
        self, pretence: rehearsal.Rehearsal, tensors: Tensors, settings: tuple[Any, ...]
    ) -> list[Any]:
        def placed(name: str, x: torch.Tensor) -> Arg:
            offset, device = x.data_ptr() % BOUNDARY, pretence.device if x.is_meta else x.device
            return dataclasses.replace(describe(name, x), device=device, offset=offset)

        pairs = zip(self.names, tensors, strict=True)
        args = [None if x is None else placed(name, x) for name, x in pairs]
        planned = plan.plan(self.operation, *self._describe(args, settings), *settings[-2:])
        pretence.calls.append((planned, tensors))
        return plan.allocate(planned.results[bool(self.into) :], torch.device("meta"), torch.empty)

    def _prepare(
        self, tensors: Tensors, settings: tuple[Any, ...]
    ) -> tuple[Plan, Callable[[], routes.Route], list[int]]:
        try:
            (planned, route), addresses = self._plans.find(tensors, settings)
        except (AttributeError, TypeError) as error:
            failure = error
        else:
            _report(self.operation.faults, planned, tensors)
            return planned, route, addresses
        self._describe(tensors, settings)  # Names the argument that is of the wrong type.
        self.operation.family(settings[-2])
        raise failure

    def _build(
        self, settings: tuple[Any, ...], offsets: tuple[Any, ...], *layouts: Any
    ) -> tuple[Plan, Callable[[], routes.Route]]:
        """Making the route compiles, which a call that is only validated must not."""
        args = [
            x and Arg(name, tuple(x[0]), dtype_name(x[1]), *x[2:], offset=offset)  # type: ignore[misc]
            for name, x, offset in zip(self.names, layouts, offsets, strict=True)
        ]
        planned = plan.plan(self.operation, *self._describe(args, settings), *settings[-2:])
        return planned, functools.cache(functools.partial(routes.route, planned, self._pads))

    def _describe(self, tensors: Tensors, settings: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        """The operands, `into` and the options. `tensors` may already be descriptions."""
        optional = [field.optional for field in self.signature.operands] + [False]
        args = [
            x if isinstance(x, Arg) or (x is None and may_lack) else describe(name, x)
            for name, x, may_lack in zip(self.names, tensors, optional, strict=False)
        ]
        into, options = args.pop() if self.into else None, self.operation.options(settings[:-2])
        arguments = self.signature.unflatten([*args, *options])
        arguments |= self.adapt(**arguments, out=into)
        operands = [x for name, x in arguments.items() if name not in self.signature.options]
        args = self.signature.flatten(operands, arguments)
        count = self.operand_count
        return args[:count], into, tuple(args[count:])


def is_traced(tensors: Tensors) -> bool:
    """Whether torch records the call or only pretends to make it, so it must be a custom op."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return not _REAL.issuperset(map(type, tensors)) and any(map(is_fake, tensors))


_TORCH = debug.Library(
    is_on_host=lambda x: True,
    is_concrete=lambda x: True,
    whole=lambda x: x.detach() if x.is_floating_point() else dense_copy(x),
    to_host=lambda x: (x.float() if x.is_floating_point() else x).numpy(force=True),
)


def _report(checks: Sequence[debug.Check], planned: Plan, tensors: Tensors) -> None:
    """Runs checks of values, on CPU tensors or in debug mode."""
    program = planned.program
    if program.device.name == "cpu" or (debug.is_enabled() and planned.device.type != "meta"):
        values = planned.viewed(tensors)
        debug.report(checks, program.operation.signature, values, program.options, _TORCH)


def _as_a_custom_op(results: list[Any], args: Sequence[Any]) -> Any:
    """It returns one tensor bare, and cannot return None for one."""
    tensors = [args[0].new_empty(0) if x is None else x for x in results]
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None
