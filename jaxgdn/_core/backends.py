"""The backends, the devices that they run on, and which of them runs an operation."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxgdn._core import packages
from pallas_kernels.mosaic.compat import version_obstacle
from pallas_kernels.spec import Device, is_compressed

HOPPER, AMPERE = (9, 0), (8, 0)


class FallbackWarning(UserWarning):
    """`backend="auto"` chose plain XLA on a GPU."""


class Choice(NamedTuple):
    """A backend, and a sentence on why it was chosen."""

    backend: str
    reason: str


def device_of(array: Any = None) -> Device:
    """Where `array` is, or for a tracer where JAX puts new arrays."""
    if _is_placed(array):
        return _describe(next(iter(array.sharding.device_set)))
    device = jax.config.jax_default_device  # Or a platform's name, or None.
    return _describe(
        device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
    )


def is_committed(array: Any) -> bool:
    return _is_placed(array) and array.committed


def _is_placed(array: Any) -> bool:
    return isinstance(array, jax.Array | jax.Ref) and not isinstance(array, jax.core.Tracer)


@functools.cache
def _describe(device: Any) -> Device:
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return Device(device.device_kind)
    major, minor = map(int, device.compute_capability.split("."))
    sizes = device.core_count, device.shared_memory_per_block_optin
    return Device(device.device_kind, (major, minor), *sizes)


@dataclasses.dataclass(frozen=True)
class Family:
    """A way to run kernels. Its name is that of its plainest backend."""

    name: str
    #: Why the installed packages cannot build it. It is told whether the caller uses torch.
    missing: Callable[[bool], str | None] = lambda from_torch: None
    #: Whether it runs on a compute capability, and what to say if not.
    serves: Callable[[tuple[int, int]], bool] = lambda capability: True
    needs: str = ""

    def software_obstacle(self, from_torch: bool = False) -> str | None:
        return self.missing(from_torch)

    def hardware_obstacle(self, device: Device) -> str | None:
        if self.serves(device.capability or (0, 0)):
            return None
        return f"{self.needs}, and the device is {device.name}"


XLA, INTERPRET = Family("xla"), Family("interpret", lambda _: version_obstacle())
MOSAIC = Family(
    "mosaic",
    lambda _: version_obstacle(),
    HOPPER.__eq__,
    "the Mosaic kernels need a Hopper GPU (H100, H200)",
)
TRITON = Family(
    "triton",
    packages.triton_obstacle,
    AMPERE.__le__,
    "the Triton kernels need an NVIDIA GPU from Ampere on",
)
FAMILIES = {family.name: family for family in (MOSAIC, TRITON, XLA, INTERPRET)}


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """One way to run an operation.

    `obstacle` and `suits` get the `device` and descriptions of the call's arguments, by name.
    """

    name: str
    family: Family
    #: Takes the operation's arguments, and returns a tuple of its outputs.
    implementation: Callable[..., tuple[Any, ...]]
    #: A sentence on why it does not serve this valid input, or None.
    obstacle: Callable[..., str | None] = lambda **_: None
    #: For a backend that "auto" takes only for some inputs.
    suits: Callable[..., bool] | None = None
    #: Why a row's bits depend on the other rows, if they do.
    varies_because: str | None = None
    #: Whether deterministic mode must give it one row at a time.
    rowwise: bool = False


def mosaic(
    kernel: Callable[..., Any], names: tuple[str, str] = ("mosaic", "interpret"), **more: Any
) -> tuple[Backend, Backend]:
    """A Mosaic kernel, on the GPU and in the interpreter."""
    return Backend(names[0], MOSAIC, kernel, **more), Backend(names[1], INTERPRET, kernel, **more)


def triton(kernel: Callable[..., Any]) -> Backend:
    return Backend("triton", TRITON, kernel, triton_obstacle)


def triton_obstacle(pool: Any, **_: Any) -> str | None:
    return "the Triton kernels do not serve an 8-bit cache" if is_compressed(pool) else None


def xla(reference: Callable[..., Any], rowwise: bool = False) -> Backend:
    return Backend("xla", XLA, reference, rowwise=rowwise)


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    warnings.warn(f"jaxgdn: {message}", FallbackWarning, stacklevel=2)


def warn_of_xla(operation: str, reason: str) -> None:
    warn_once(f"{operation} falls back to XLA, which is slower, because {reason}")
