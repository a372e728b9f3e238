"""The backends, the devices that they run on, and which of them runs an operation."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax

from jaxgdn._core import packages
from pallas_kernels.mosaic.compat import version_obstacle
from pallas_kernels.spec import HOPPER, Device

BackendName = Literal[
    "auto",
    "mosaic",
    "mosaic-portable",
    "mosaic-split",
    "mosaic-fused",
    "triton",
    "xla",
    "interpret",
    "interpret-portable",
    "interpret-split",
    "interpret-fused",
]
#: What Hopper's form of a kernel needs: one that only streams memory, and one that multiplies.
PREFETCH = "TMA", "dependent launch"
TENSOR_CORES = "wgmma", *PREFETCH, "clusters"
#: The GPUs that the kernels are compiled for and have not run on, with the shared memory that
#: NVIDIA's programming guide gives a block of each.
OTHER_GPUS = {
    f"sm_{number}": Device(f"an sm_{number} GPU", divmod(number, 10), smem_bytes=kib * 1024)
    for number, kib in {80: 163, 86: 99, 89: 99, 100: 227, 120: 99}.items()
}


class FallbackWarning(UserWarning):
    """`backend="auto"` chose plain XLA on a GPU."""


class Choice(NamedTuple):
    """A backend, and a sentence on why it was chosen."""

    backend: BackendName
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
    return emulated(Device(device.device_kind, (major, minor), *sizes))


def emulated(gpu: Device) -> Device:
    """`gpu`, or the lesser one that JAXGDN_EMULATE names, whose kernels a Hopper can run too."""
    if not (name := os.environ.get("JAXGDN_EMULATE")):
        return gpu
    if name not in OTHER_GPUS or gpu.capability != HOPPER:
        needs = f"it must be one of {list(OTHER_GPUS)}, and the GPU a Hopper"
        raise ValueError(f"JAXGDN_EMULATE is {name!r} on {gpu.name}: {needs}")
    return OTHER_GPUS[name]._replace(name=f"{gpu.name} as {name}", sms=gpu.sms)


@dataclasses.dataclass(frozen=True)
class Family:
    """A way to run kernels. Its name is that of its plainest backend."""

    name: BackendName
    #: Why the installed packages cannot build it. It is told whether the caller uses torch.
    software_obstacle: Callable[..., str | None] = lambda from_torch=False: None
    #: What to call its kernels, if they need an NVIDIA GPU.
    kernels: str = ""
    #: The GPU that Mosaic kernels are built for where the device cannot run them.
    stand_in: Device | None = None
    #: The features that they do without on any GPU.
    unused: tuple[str, ...] = ()

    @property
    def interprets(self) -> bool:
        return bool(self.stand_in) and not self.kernels

    @property
    def launches_mosaic(self) -> bool:
        return bool(self.stand_in and self.kernels)

    def hardware_obstacle(self, device: Device, needs: Sequence[str] = ()) -> str | None:
        if self.kernels and not device.has("cp.async"):
            return (
                f"{self.kernels} need an NVIDIA GPU from Ampere on, and the device is {device.name}"
            )
        if lacking := [feature for feature in needs if not device.has(feature)]:
            return (
                f"the {self.name} kernel needs {' and '.join(lacking)}, which {device.name} lacks"
            )
        return None


def _mosaic_missing(from_torch: bool = False) -> str | None:
    return version_obstacle()


_MOSAIC, _H100, _SMALLEST = "the Mosaic kernels", Device("an H100", HOPPER), OTHER_GPUS["sm_89"]
MOSAIC = Family("mosaic", _mosaic_missing, _MOSAIC, _H100)
PORTABLE = Family("mosaic-portable", _mosaic_missing, _MOSAIC, _SMALLEST, ("wgmma", "TMA"))
TRITON = Family("triton", packages.triton_obstacle, "the Triton kernels")
XLA = Family("xla")
INTERPRET = Family("interpret", _mosaic_missing, stand_in=_H100)
INTERPRET_PORTABLE = Family("interpret-portable", _mosaic_missing, stand_in=_SMALLEST)
FAMILIES = {x.name: x for x in (MOSAIC, PORTABLE, TRITON, XLA, INTERPRET, INTERPRET_PORTABLE)}


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """One way to run an operation.

    `obstacle` and `suits` get descriptions of the call's arguments by name, and the `device` that
    it is `built_for`. An obstacle is also how a kernel says that it needs more shared memory.
    """

    name: BackendName
    family: Family
    #: Takes the operation's arguments, and returns a tuple of its outputs.
    implementation: Callable[..., tuple[Any, ...]]
    #: A sentence on why it does not serve this valid input, or None.
    obstacle: Callable[..., str | None] = lambda **_: None
    #: For a backend that "auto" takes only for some inputs.
    suits: Callable[..., bool] | None = None
    #: Why a row's bits depend on the other rows, if they do.
    varies_because: str | None = None
    #: If deterministic mode must run it in another way: takes the operation's signature, the
    #: implementation, its flat operands and its options, and returns the outputs.
    deterministically: Callable[..., tuple[Any, ...]] | None = None
    #: Why torch callers cannot have it, if they cannot.
    only_from_jax: str | None = None
    #: The `spec.FEATURES` that a GPU must have for it.
    needs: tuple[str, ...] = ()

    def software_obstacle(self, from_torch: bool) -> str | None:
        return (from_torch and self.only_from_jax) or self.family.software_obstacle(from_torch)

    def hardware_obstacle(self, device: Device) -> str | None:
        return self.family.hardware_obstacle(device, self.needs)

    def built_for(self, device: Device) -> Device:
        """A Mosaic kernel can be interpreted or lowered on a host that has no GPU for it."""
        if not (stand_in := self.family.stand_in):
            return device
        if self.family.interprets or self.hardware_obstacle(device):
            device = stand_in._replace(sms=device.sms)
        return device._replace(unused=self.family.unused)


def mosaic(
    kernel: Callable[..., Any],
    families: Mapping[BackendName, Family] | None = None,
    needs: tuple[str, ...] = PREFETCH,
    **more: Any,
) -> list[Backend]:
    """A Mosaic kernel's backends: by default all four of the toolkit's, under their own names.

    On Hopper it uses what it `needs`.
    """
    families = families or {x.name: x for x in FAMILIES.values() if x.stand_in}
    return [
        Backend(name, family, kernel, needs=needs if family is MOSAIC else (), **more)
        for name, family in families.items()
    ]


def xla(reference: Callable[..., Any], **more: Any) -> Backend:
    return Backend("xla", XLA, reference, **more)


@functools.lru_cache(maxsize=256)
def warn_once(message: str, category: type[Warning] = FallbackWarning) -> None:
    warnings.warn(f"jaxgdn: {message}", category, stacklevel=2)


def warn_if_untried(device: Device) -> None:
    if device.has("cp.async") and device.capability != HOPPER:
        message = f"its kernels have been run only on Hopper GPUs, and this is {device.name}"
        warn_once(f"{message}. Run `jaxgdn check` once to test them here", UserWarning)


def warn_of_xla(operation: str, reason: str) -> None:
    warn_once(f"{operation} falls back to XLA, which is slower, because {reason}")
