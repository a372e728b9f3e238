"""One object that holds a server's choice of backends."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName, Choice
from jaxgdn._ops.functions import JAX, Functions
from jaxgdn._ops.layer import api as fused
from jaxgdn._ops.recurrent import decode, prefill, replay, verify
from pallas_kernels.spec import Device

#: For each method: the mode whose backend it uses, and its operation.
METHODS = {
    "decode": ("decode", decode.DECODE),
    "replay_decode": ("decode", replay.REPLAY),
    "fused_decode": ("decode", fused.FUSED),
    "flush": ("decode", replay.FLUSH),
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

    _front: Functions = JAX

    def __init__(
        self,
        decode: BackendName = "auto",
        prefill: BackendName = "auto",
        verify: BackendName = "auto",
        deterministic: bool = False,
    ) -> None:
        self.backends = {"decode": decode, "prefill": prefill, "verify": verify}
        self.deterministic = bool(deterministic)
        for mode, backend in self.backends.items():
            self._choose(METHODS[mode][1], backend, self._front.device_of())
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
            return self._choose(operation, backend, self._front.device_of())
        bound = inspect.signature(getattr(self._front, method)).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        for held in [v for v in given.values() if dataclasses.is_dataclass(v)]:
            given |= vars(held)
        flat = [given.get(field.name) for field in operation.signature.fields]
        described = operation.signature.describe(flat, self._front.describe)
        if "cursors" not in given:
            contracts.as_states(self._front.describe("pool", given["pool"]), compressible=False)
        options, device = (
            operation.options(flat[len(described) :]),
            self._front.device_of(given["pool"]),
        )
        operation.check(described, options)
        return self._choose(operation, backend, device, [*described, *options])

    def _choose(
        self, operation: Any, backend: BackendName, device: Device, flat: Any = None
    ) -> Choice:
        return operation.choose(
            backend, device, self.deterministic, flat, from_torch=self._front.is_torch
        )

    def _family(self, mode: str) -> BackendName:
        """The backend that goes with a mode's for the projections, the conv and the norm."""
        family = METHODS[mode][1].family(self.backends[mode])
        return "xla" if family == backends.TRITON.name else family

    def _backend(self, method: str) -> BackendName:
        mode, operation = METHODS[method]
        named = operation.backends.get(self.backends[mode])
        return named.name if named and not named.software_obstacle(self._front.is_torch) else "auto"

    def _bind(self, method: str) -> Callable[..., Any]:
        # Commit only moves bits, so it is always deterministic.
        promise = {} if method == "commit" else {"deterministic": self.deterministic}
        return functools.partial(
            getattr(self._front, method), backend=self._backend(method), **promise
        )
