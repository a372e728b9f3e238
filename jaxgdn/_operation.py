"""An operation: its contract and its backends, and how a JAX call goes through them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn import _backends, _debug
from jaxgdn._backends import Choice, Target
from jaxgdn._contracts import Arg, Args
from jaxgdn._shards import per_shard
from pallas_kernels.launch import Results, interpreting

Implementation = Callable[..., Results]
OPTIONAL = {"force_flush", "parents", "fresh", "bias", "conv_bias"}


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """Implementations take arrays and options by name, and return outputs and updates by name.

    The other callables take the dict of arrays, then the options by name.
    """

    name: str
    #: Raises on wrong input.
    check: Callable[..., Any]
    #: Fastest first, ending with "xla".
    backends: Mapping[str, Implementation]
    #: A sentence on why the Mosaic kernel does not serve this valid input, or None.
    obstacle: Callable[..., str | None] = lambda x, **options: None
    #: The arrays that are updated in place. All are indexed by `slots` along their first axis.
    updates: tuple[str, ...] = ()
    #: Checkify checks for debug mode.
    faults: Callable[..., None] | None = None
    #: Whether "mosaic-split" beats "mosaic".
    prefers_split: Callable[..., bool] = lambda x, **options: False
    #: The XLA backend in a form whose result for a row does not depend on the other rows.
    invariant_xla: Implementation | None = None

    @property
    def offered(self) -> list[str]:
        """The names a caller may give. Each Mosaic kernel also runs in the interpreter."""
        mosaic = [name for name in self.backends if name.startswith("mosaic")]
        return [*self.backends, *(name.replace("mosaic", "interpret") for name in mosaic)]

    def choose(
        self, backend: str, target: Target, x: Args | None, deterministic: bool, **options: Any
    ) -> Choice:
        """Resolves `backend`, or raises if a named one cannot run. `x` None means usual shapes."""
        _backends.require_known(self.name, backend, self.offered)

        def obstacle(name: str) -> str | None:
            shapes = x is not None and name not in ("xla", "triton")
            return _backends.software_obstacle(name) or (
                self.obstacle(x, **options) if shapes else None
            )

        if deterministic and backend.endswith("-split"):
            raise ValueError(
                f"{self.name} backend {backend!r} is not supported with deterministic inference, "
                "because where it cuts a sequence depends on the batch: "
                f"use {self.name}={backend.removesuffix('-split')!r} or 'auto'"
            )
        if backend != "auto":
            # A Mosaic kernel can be lowered for a GPU that this host does not have.
            absent = _backends.hardware_obstacle(backend, target) if backend == "triton" else None
            self.refuse(backend, obstacle(backend) or absent)
            return Choice(backend, "it was named")
        split = x is not None and not deterministic and self.prefers_split(x, **options)
        reasons: dict[str, None] = {}
        for name in self.backends:
            if name == "mosaic-split" and not split:
                continue
            if not (reason := _backends.hardware_obstacle(name, target) or obstacle(name)):
                best = f"it is the fastest{' deterministic one' * deterministic} on {target.name}"
                return Choice(name, "; ".join(reasons) or best)
            reasons[reason] = None
        raise AssertionError("XLA serves every input")

    def refuse(self, backend: str, obstacle: str | None) -> None:
        """Raises if there is an obstacle to a named backend."""
        if obstacle:
            raise ValueError(f"`backend` {backend!r} cannot run {self.name}: {obstacle}")

    def resolve(
        self, backend: str, target: Target, x: Args, deterministic: bool, **options: Any
    ) -> str:
        """Checks the arguments, and returns the backend that is to run."""
        self.check(x, **options)
        choice = self.choose(backend, target, x, deterministic, **options)
        if any(arg.size == 0 for arg in x.values()):
            return "xla"  # There is nothing to launch.
        falls_back = backend == "auto" and choice.backend == "xla" and len(self.backends) > 1
        if falls_back and target.capability:
            _backends.warn_once(self.name, choice.reason)
        return choice.backend

    def __call__(
        self, arrays: Mapping[str, Any], backend: str, deterministic: bool = False, **options: Any
    ) -> Results:
        """Runs on JAX arrays. `OPTIONAL` ones that are None are left out."""
        x = {k: v for k, v in arrays.items() if v is not None or k not in OPTIONAL}
        x |= {k: jnp.asarray(v) for k, v in x.items() if isinstance(v, list | tuple)}
        args = tuple((k, Arg.of(k, v)) for k, v in x.items())
        main = x[self.updates[0] if self.updates and self.updates[0] in x else next(iter(x))]
        target, settings = Target.of(main), tuple(options.items())
        backend = _resolve(self, backend, target, args, deterministic, settings)
        traced = any(isinstance(array, jax.core.Tracer) for array in x.values())
        if not traced:
            self.refuse(backend, _backends.hardware_obstacle(backend, target))
        _debug.report(self.faults, x, options)
        return run(self, backend, deterministic, settings, x)


@functools.lru_cache(maxsize=4096)
def _resolve(
    operation: Operation, backend: str, target: Target, args: Any, deterministic: bool, options: Any
) -> str:
    return operation.resolve(backend, target, dict(args), deterministic, **dict(options))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def run(
    operation: Operation, backend: str, deterministic: bool, options: Any, x: Mapping[str, Any]
) -> Results:
    """Runs a resolved backend on checked arrays."""
    implementation = operation.backends[backend.replace("interpret", "mosaic")]
    if backend == "xla" and deterministic and operation.invariant_xla:
        implementation = operation.invariant_xla
    x = {k: v.astype(jnp.int32) if v.dtype == jnp.bool_ else v for k, v in x.items()}
    token = interpreting.set(backend.startswith("interpret"))
    try:
        return per_shard(functools.partial(implementation, **dict(options)), x)
    finally:
        interpreting.reset(token)
