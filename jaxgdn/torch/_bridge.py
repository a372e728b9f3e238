"""Makes an operation callable on tensors: checked once for each signature, then launched."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from interop.dlpack import dtype_name
from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._backends import Target
from jaxgdn._contracts import Arg, Args
from jaxgdn._operation import Operation
from jaxgdn.torch import _routes
from jaxgdn.torch._call import Buckets, Call, Route, Tensors
from jaxgdn.torch._views import BOUNDARY

Options = dict[str, Any]

#: The schema types of the options of every recurrent operation.
RULE = {"scale": "float?", "l2norm": "bool", "lower_bound": "float?"}
#: Index tensors that may come as int64, as torch makes them.
NARROWED = {"slots", "cu_seqlens", "accepted", "parents"}

_compiling = threading.RLock()


class Bridge:
    """A call takes the tensors, the options, the backend and `deterministic`, all by position.

    Under `torch.compile` it is the custom op `jaxgdn::<name>`. An eager call skips torch's
    dispatcher, which would cost more than all the rest.

    Args:
      tensors: Their names in `operation`. A trailing "?" allows None.
      options: Their names and schema types.
      returns: The operation's outputs that are returned as new tensors.
      into: Those that are written into the tensor of the same name.
      labels: The caller's names for tensors, where they differ.
      buckets: For operations whose number of tokens changes from call to call.
      check: Further rules, applied first.
      adapt: Turns tensors and options into the operation's. Tensors may only become views that
        start at the same address.
    """

    def __init__(
        self,
        name: str,
        operation: Operation,
        tensors: str,
        options: Mapping[str, str] | None = None,
        *,
        returns: Sequence[str] = (),
        into: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        buckets: Buckets | None = None,
        check: Callable[..., None] = lambda x, **options: None,
        adapt: Callable[[Tensors, Options], tuple[Tensors, Options]] = lambda x, o: (x, o),
    ) -> None:
        self.operation, self.returns, self.into = operation, returns, into
        self.names = [word.rstrip("?") for word in tensors.split()]
        self.optional = {word[:-1] for word in tensors.split() if word.endswith("?")}
        self.options, self.labels = dict(options or {}), labels or {}
        self.check, self.adapt, self.buckets = check, adapt, buckets
        self.written = [n for n in self.names if n in (*operation.updates, *into)]
        self._routes: dict[Any, Route] = {}

        def tensor_type(n: str) -> str:
            return f"Tensor{f'({n}!)' * (n in self.written)}{'?' * (n in self.optional)} {n}"

        parameters = [*map(tensor_type, self.names), *(f"{t} {n}" for n, t in self.options.items())]
        results = ", ".join(["Tensor"] * len(returns))
        schema = f"({', '.join(parameters)}, str backend, bool deterministic) -> ({results})"
        self.custom_op = torch.library.custom_op(
            f"jaxgdn::{name}", self._run, mutates_args=self.written, schema=schema
        )
        self.custom_op.register_fake(self._fake)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            # These are inference kernels, and a weight that requires grad must not ask for one.
            return self.custom_op(
                *[x.detach() if getattr(x, "requires_grad", False) else x for x in args]
            )
        return self._run(*args)

    def validate(self, *args: Any) -> None:
        """Raises what the call would, for a caller that has something to write before it."""
        if not torch.compiler.is_compiling():
            self._call(args[: len(self.names)], args[len(self.names) :])

    def _run(self, *args: Any) -> Any:
        tensors, settings = args[: len(self.names)], args[len(self.names) :]
        try:
            addresses = [x.data_ptr() for x in tensors if x is not None]
            key = (
                settings,
                *[address % BOUNDARY for address in addresses],
                *[None if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors],
            )
            route = self._routes.get(key)
        except (AttributeError, TypeError):
            self._call(tensors, settings)  # Names the argument that is of the wrong type.
            raise
        if route is None:
            call = self._call(tensors, settings)
            with _compiling:
                route = self._routes[key] = _routes.route(call, call.adapt(tensors))
        if _debug.is_enabled():
            self._call(tensors, settings).report_faults(tensors)
        return _unwrap(route(tensors, addresses))

    def _named(self, tensors: Sequence[torch.Tensor | None]) -> Tensors:
        pairs = zip(self.names, tensors, strict=True)
        return {n: x for n, x in pairs if x is not None or n not in self.optional}  # type: ignore[misc]

    def _args(self, tensors: Tensors) -> Args:
        return {
            name: describe(self.labels.get(name, name), x, narrow=name in NARROWED)
            for name, x in tensors.items()
        }

    def _call(self, tensors: Sequence[torch.Tensor | None], settings: Sequence[Any]) -> Call:
        """Checks the arguments and resolves the backend."""
        *values, backend, deterministic = settings
        named, options = self._named(tensors), dict(zip(self.options, values, strict=True))
        given = self._args(named)
        self.check(given, **options)
        contracts.same_device(given)
        adapt = functools.partial(self._adapted, options)
        x, options = adapt(named)
        inputs = self._args({k: v for k, v in x.items() if k not in self.into})
        target = target_of(next(iter(x.values())).device)
        backend = self.operation.resolve(backend, target, inputs, deterministic, **options)
        return Call(
            self.operation,
            backend,
            deterministic,
            target,
            inputs,
            options,
            self.returns,
            self.into,
            self.buckets,
            lambda tensors: adapt(self._named(tensors))[0],
        )

    def _adapted(self, options: Options, tensors: Tensors) -> tuple[Tensors, Options]:
        tensors, options = self.adapt(dict(tensors), dict(options))
        if "l2norm" in options:
            options["rule"] = contracts.rule(*(options.pop(name, None) for name in RULE))
        return tensors, options

    def _fake(self, *args: Any) -> Any:
        if not self.returns:
            return None
        return _unwrap(
            self._call(args[: len(self.names)], args[len(self.names) :]).outputs(torch.empty)
        )


def describe(name: str, tensor: Any, narrow: bool = False) -> Arg:
    """What the contracts see of a tensor. With `narrow`, int64 counts as int32."""
    message = f"`{name}` must be a torch tensor, got {type(tensor).__name__}"
    contracts.require(isinstance(tensor, torch.Tensor), message, TypeError)
    dtype = "int32" if narrow and tensor.dtype == torch.int64 else dtype_name(tensor.dtype)
    shape, strides = (tuple(map(int, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return Arg(name, shape, dtype, strides, str(tensor.device))


def target_of(device: torch.device) -> Target:
    if device.type != "cuda" or torch.version.hip:
        return Target(device.type, None)
    return Target(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))


def _unwrap(results: list[torch.Tensor]) -> Any:
    """As a custom op returns them."""
    return results[0] if len(results) == 1 else tuple(results) or None
