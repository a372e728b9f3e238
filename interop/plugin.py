"""Compiles and launches one Mosaic kernel through the private C entry points of JAX's CUDA plugin.

Their arguments differ between releases, so only releases whose ABI was read are served.
"""

import ctypes
import functools
import importlib
import importlib.metadata
import threading
from collections.abc import Callable
from typing import Any

import jax.experimental.mosaic.gpu  # noqa: F401  (tells the plugin where its runtime library is)

KNOWN_RELEASES = ("0.11.2", "0.12.1")

#: Takes the raw stream and the array of buffer addresses.
Launcher = Callable[[int, Any], None]

_POINTER = ctypes.c_void_p
_bound = threading.local()


@functools.cache
def _installed() -> tuple[str, str] | None:
    """The plugin's module and release."""
    for cuda in ("cuda13", "cuda12"):
        try:
            return f"jax_plugins.xla_{cuda}", importlib.metadata.version(f"jax-{cuda}-pjrt")
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def obstacle() -> str | None:
    """Why kernels cannot be launched directly, or None if they can."""
    if (plugin := _installed()) is None:
        return "JAX's CUDA plugin is not installed"
    if plugin[1] not in KNOWN_RELEASES:
        known = " and ".join(KNOWN_RELEASES)
        return f"the launch ABI of JAX's CUDA plugin is known for {known}, not for {plugin[1]}"
    return None


def bind_thread(device: int) -> None:
    """Makes the device's context current on this thread, which torch does only when it must."""
    if getattr(_bound, "device", None) != device:
        driver, context = ctypes.CDLL("libcuda.so.1"), _POINTER()
        status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        if status := status or driver.cuCtxSetCurrent(context):
            raise RuntimeError(
                f"could not enter the CUDA context of device {device}: error {status}"
            )
        _bound.device = device


@functools.cache
def load(module: bytes, device: int) -> Launcher:
    """Compiles a serialised Mosaic module for the current device. It stays loaded for good."""
    plugin = _installed()
    assert plugin is not None and plugin[1] in KNOWN_RELEASES
    bind_thread(device)
    library = ctypes.CDLL(importlib.import_module(plugin[0])._get_library_path())
    library.MosaicGpuCompile.argtypes = [ctypes.c_char_p, ctypes.c_int]
    library.MosaicGpuCompile.restype = ctypes.POINTER(_POINTER)
    compiled = library.MosaicGpuCompile(module, len(module))
    if not compiled:
        raise RuntimeError("JAX's CUDA plugin could not compile a Mosaic kernel")
    if plugin[1] == "0.11.2":
        launch = ctypes.CFUNCTYPE(None, *[_POINTER] * 3)(compiled[1])
        return functools.partial(launch, compiled[0])
    launch = ctypes.CFUNCTYPE(None, *[_POINTER] * 4, ctypes.c_int)(compiled[1])
    kernel, function = compiled[2], compiled[0]
    return lambda stream, buffers: launch(kernel, function, stream, buffers, device)
