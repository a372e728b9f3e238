"""`jaxgdn info`."""

import importlib.metadata
import platform

import jaxgdn
from jaxgdn._core.backends import MOSAIC, device_of
from jaxgdn._core.operation import OPERATIONS


def versions() -> dict[str, str]:
    """Those of the packages that matter, where installed."""
    found = {"jaxgdn": jaxgdn.__version__, "python": platform.python_version()}
    for name in ("jax", "torch", "triton", "jax-triton", "transformers"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def run() -> int:
    device = device_of()
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"Device: {device.name}. At the head sizes of Qwen3-Next, backend='auto' picks:")
    groups: dict[tuple[str, str], list[str]] = {}
    for operation in [x for x in OPERATIONS.values() if x.has_kernels]:
        groups.setdefault(operation.choose("auto", device, False), []).append(operation.name)
    for (backend, reason), names in groups.items():
        print(f"\n{backend} for {', '.join(names)}")
        print(*(f"  because {part}" for part in reason.split("; ")), sep="\n")
    if obstacle := MOSAIC.software_obstacle():
        print(f"\nOn any device, {obstacle}.")
    return 0
