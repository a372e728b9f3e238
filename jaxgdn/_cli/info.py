"""`jaxgdn info`."""

import importlib.metadata
import platform

import jaxgdn
from jaxgdn._backends import Target, software_obstacle
from jaxgdn._dispatcher import METHODS
from jaxgdn._ops import conv, moe, norm

OPERATIONS = [
    *(operation for _, operation in METHODS.values()),
    *(conv.CONV_DECODE, conv.CONV_PREFILL, conv.CONV_VERIFY, conv.CONV_COMMIT, norm.NORM),
    *(moe.GATING, moe.PREPARE, moe.ROUTE, moe.PERMUTE, moe.UNPERMUTE),
]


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
    target = Target.of()
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"Device: {target.name}. At the head sizes of Qwen3-Next, backend='auto' picks:")
    groups: dict[tuple[str, str], list[str]] = {}
    for operation in OPERATIONS:
        groups.setdefault(operation.choose("auto", target, None, False), []).append(operation.name)
    for (backend, reason), names in groups.items():
        print(f"\n{backend} for {', '.join(names)}")
        print(*(f"  because {part}" for part in reason.split("; ")), sep="\n")
    if obstacle := software_obstacle("mosaic"):
        print(f"\nOn any device, {obstacle}.")
    return 0
