"""`jaxgdn info`."""

import importlib.metadata
import platform

import jaxgdn
from interop import plugin
from jaxgdn._core.backends import MOSAIC, OTHER_GPUS, device_of
from jaxgdn._core.operation import OPERATIONS
from jaxgdn_plugins import SGLANG, SWITCH, VLLM, Engine, is_on
from pallas_kernels.spec import FEATURES, Device


def versions() -> dict[str, str]:
    """Those of the packages that matter, where installed."""
    found = {"jaxgdn": jaxgdn.__version__, "python": platform.python_version()}
    for name in ("jax", "torch", "triton", "jax-triton", "transformers"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def machine(device: Device) -> list[str]:
    """The lines that a bug report needs."""
    lines = [", ".join(f"{name} {version}" for name, version in versions().items())]
    if not device.capability:
        return [*lines, f"Device: {device.name}"]
    name = "sm_{}{}".format(*device.capability)
    sizes = f"{device.sms} SMs, {device.smem_bytes // 1024} KiB of shared memory a block"
    features = ", ".join(filter(device.has, FEATURES)) or "no feature that the kernels need"
    return [*lines, f"Device: {device.name} ({name}), with {sizes}, and {features}"]


def run() -> int:
    device = device_of()
    print(*machine(device), sep="\n")
    print(f"The kernels have run on Hopper, and are only compiled for {', '.join(OTHER_GPUS)}.")
    print("`jaxgdn check` tests them here.\n")
    print("At the head sizes of Qwen3-Next, backend='auto' picks:")
    groups: dict[tuple[str, str], list[str]] = {}
    for operation in [x for x in OPERATIONS.values() if x.has_kernels]:
        groups.setdefault(operation.choose("auto", device, False), []).append(operation.name)
    for (backend, reason), names in groups.items():
        print(f"\n{backend} for {', '.join(names)}")
        print(*(f"  because {part}" for part in reason.split("; ")), sep="\n")
    if obstacle := MOSAIC.software_obstacle():
        print(f"\nOn any device, {obstacle}.")
    print(f"\nThe plug-ins are {'on' if is_on() else f'off; {SWITCH}=1 turns them on'}.")
    print(*(_plug_in(engine, device) for engine in (SGLANG, VLLM)), sep="\n")
    return 0


def _plug_in(engine: Engine, device: Device) -> str:
    if not (release := engine.installed()):
        return f"{engine.name} is not installed."
    kernels = MOSAIC.hardware_obstacle(device) or MOSAIC.software_obstacle() or plugin.obstacle()
    if kernels:
        return f"{engine.name} {release} would keep its own kernels, because {kernels}."
    if not engine.is_tested():
        handed = "its prefill and plain decode, if they agree with its own at start-up"
        return f"{engine.name} {release} is not a tested release. It would hand over {handed}."
    return f"{engine.name} {release} would hand over its GDN and KDA layers' {engine.takes_over}."
