"""One object that holds a server's choice of backends."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import Choice
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.layer import api as fused
from jaxgdn._ops.recurrent import decode, flush, prefill, replay, verify
from pallas_kernels.spec import Device, is_compressed, state_shape

#: For each method: the mode whose backend it uses, and its operation.
METHODS = {
    "decode": ("decode", decode.DECODE),
    "replay_decode": ("decode", replay.REPLAY),
    "fused_decode": ("decode", fused.FUSED),
    "flush": ("decode", flush.FLUSH),
    "prefill": ("prefill", prefill.PREFILL),
    "verify": ("verify", verify.VERIFY),
    "commit": ("verify", verify.COMMIT),
}


class Dispatcher:
    """Has the functions of the same names as methods, each on the backend chosen for its mode.

    `decode` also governs `replay_decode`, `fused_decode` and `flush`, and `verify` governs
    `commit`. Where the named backend has no such kernel, that function runs as under "auto".

    Args:
      deterministic: Promises the same bits on every run, whatever else is in the batch.

    Raises:
      ValueError: For a backend that is unknown, not installed, or unable to keep that promise.
    """

    def __init__(
        self,
        decode: str = "auto",
        prefill: str = "auto",
        verify: str = "auto",
        deterministic: bool = False,
    ) -> None:
        self.backends = {"decode": decode, "prefill": prefill, "verify": verify}
        self.deterministic = bool(deterministic)
        for mode, backend in self.backends.items():
            self._choose(METHODS[mode][1], backend, self._device())
        self.decode, self.replay_decode = self._bind("decode"), self._bind("replay_decode")
        self.fused_decode, self.flush = self._bind("fused_decode"), self._bind("flush")
        self.prefill = self._bind("prefill")
        self.verify, self.commit = self._bind("verify"), self._bind("commit")

    def __repr__(self) -> str:
        named = ", ".join(f"{mode}={backend!r}" for mode, backend in self.backends.items())
        return f"Dispatcher({named}, deterministic={self.deterministic})"

    def explain(self, method: str, *args: Any, **kwargs: Any) -> Choice:
        """The backend that a method gets, and why. Nothing is run.

        Given the method's arguments it answers for those; without them, for the usual model
        shapes on the default device.
        """
        contracts.require(
            method in METHODS, f"`method` must be one of {list(METHODS)}, got {method!r}"
        )
        operation, backend = METHODS[method][1], self._backend(method)
        if not args and not kwargs:
            return self._choose(operation, backend, self._device())
        bound = inspect.signature(self._function(method)).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        for held in [v for v in given.values() if dataclasses.is_dataclass(v)]:
            given |= vars(held)
        flat = [given.get(field.name) for field in operation.signature.fields]
        described = operation.signature.describe(flat, self._describe)
        if method == "prefill" and "cursors" in given:
            described = [_widened(x) if x and x.name == "pool" else x for x in described]
        options, device = operation.options(flat[len(described) :]), self._device(given["pool"])
        operation.check(described, options)
        return self._choose(operation, backend, device, [*described, *options])

    def _choose(self, operation: Any, backend: str, device: Device, flat: Any = None) -> Choice:
        return operation.choose(
            backend, device, self.deterministic, flat, from_torch=self._on_torch
        )

    def _family(self, mode: str) -> str:
        """The backend that goes with a mode's for the projections, the conv and the norm."""
        family = METHODS[mode][1].family(self.backends[mode])
        return "xla" if family == backends.TRITON.name else family

    def _backend(self, method: str) -> str:
        mode, operation = METHODS[method]
        named = operation.backends.get(self.backends[mode])
        return named.name if named and not named.family.missing(self._on_torch) else "auto"

    def _bind(self, method: str) -> Callable[..., Any]:
        # Commit only moves bits, so it is always deterministic.
        promise = {} if method == "commit" else {"deterministic": self.deterministic}
        return functools.partial(self._function(method), backend=self._backend(method), **promise)

    # The torch front end overrides the rest.

    _on_torch = False

    def _function(self, method: str) -> Callable[..., Any]:
        return getattr(importlib.import_module("jaxgdn"), method)

    def _device(self, array: Any = None) -> Device:
        return backends.device_of(array)

    def _describe(self, name: str, array: Any) -> Arg:
        return Arg.of(name, array)


def _widened(pool: Arg) -> Arg:
    """What prefill sees of a cache's pool. An 8-bit one's rows are copied as float32."""
    if not is_compressed(pool):
        return pool
    return dataclasses.replace(pool, shape=state_shape(pool), dtype_name="float32", strides=None)
