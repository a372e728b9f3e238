"""Which backend runs an operation, and why."""

import dataclasses
import importlib.util
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from pallas_kernels.compat import version_obstacle

HOPPER, AMPERE = (9, 0), (8, 0)


class FallbackWarning(UserWarning):
    """`backend="auto"` chose plain XLA on a GPU."""


class Choice(NamedTuple):
    """A backend, and a sentence on why it was chosen."""

    backend: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that an operation will run on."""

    name: str
    #: The compute capability of an NVIDIA GPU, and None for any other device.
    capability: tuple[int, int] | None

    @classmethod
    def of(cls, array: Any = None) -> "Target":
        """Where `array` is, or for a tracer where JAX puts new arrays."""
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            device = next(iter(array.devices()))
        else:
            device = jax.config.jax_default_device
            if not isinstance(device, jax.Device):  # A platform's name, or None.
                device = jax.local_devices(backend=device)[0]
        if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
            return cls(device.device_kind, None)
        major, minor = device.compute_capability.split(".")
        return cls(device.device_kind, (int(major), int(minor)))


def hardware_obstacle(backend: str, target: Target) -> str | None:
    """Why `target` cannot run a backend, whatever the shapes."""
    found = f"and the device is {target.name}"
    if backend.startswith("mosaic") and target.capability != HOPPER:
        return f"the Mosaic kernels need a Hopper GPU (H100, H200), {found}"
    if backend == "triton" and (target.capability or (0, 0)) < AMPERE:
        return f"the Triton kernels need an NVIDIA GPU from Ampere on, {found}"
    return None


def software_obstacle(backend: str) -> str | None:
    """Why the installed packages cannot build a backend."""
    if backend == "triton":
        missing = [m for m in ("triton", "jax_triton") if importlib.util.find_spec(m) is None]
        fix = "install jaxgdn's `triton` extra, on Python 3.12 or newer"
        return f"the triton backend needs {' and '.join(missing)}: {fix}" if missing else None
    return None if backend == "xla" else version_obstacle()


def require_known(operation: str, backend: Any, offered: Collection[str]) -> None:
    if backend != "auto" and backend not in offered:
        names = ", ".join(repr(name) for name in ("auto", *offered))
        raise ValueError(f"Unsupported `backend` {backend!r} for {operation}: use one of {names}")


_warned: set[tuple[str, str]] = set()


def warn_once(operation: str, reason: str) -> None:
    if (operation, reason) not in _warned:
        _warned.add((operation, reason))
        message = f"jaxgdn: {operation} falls back to XLA, which is slower, because {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
