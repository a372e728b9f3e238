"""Compiles and launches one Mosaic kernel through the private C entry points of JAX's CUDA plugin.

They differ between releases, so only the releases in `ABIS` are served.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import struct
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import jax.experimental.mosaic.gpu

from interop import jax_private

#: Takes the raw stream and the packed 64-bit words that the module's host code reads: the buffers'
#: addresses, then any others. Threads may share it. It raises if the driver refuses the launch.
Launcher = Callable[[int, bytes], None]

_bound = threading.local()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _failure(action: str, status: int) -> RuntimeError:
    name = c_char_p()
    _driver().cuGetErrorName(status, ctypes.byref(name))
    return RuntimeError(f"could not {action}: {(name.value or b'CUDA error').decode()} ({status})")


def _launch_by_plugin(compiled: Any) -> Launcher:
    """The module's host code launches the kernel, and returns the driver's status."""
    function = c_void_p(compiled[0])
    host_code = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p)(compiled[1])

    def launch(stream: int, buffers: bytes) -> None:
        if status := host_code(function, stream, buffers):
            raise _failure("launch a Mosaic kernel", status)

    return launch


class _Spec(ctypes.Structure):
    """The plugin's MosaicKernelSpec. Its two vectors are absl::InlinedVector: a tag, which is
    `size << 1 | on_heap`, and then either the elements or a pointer to them."""

    _fields_ = (
        *(("grid_and_block", c_uint64 * 3), ("cluster", c_uint * 3), ("shared_bytes", c_uint)),
        *(("dependent", ctypes.c_bool), ("args_tag", c_uint64), ("args", c_uint64 * 16)),
        *(("values_tag", c_uint64), ("values", c_uint64 * 32)),
    )

    def parameters(self) -> Any:
        """Where each of the kernel's parameters lies. Later fills put them in the same places."""
        args = self.args[0] if self.args_tag & 1 else ctypes.addressof(self.args)
        values = self.values[0] if self.values_tag & 1 else ctypes.addressof(self.values)
        # An argument is a device pointer (kind 0), or the offset of something passed by value.
        entries = struct.iter_unpack("i4xB7x", ctypes.string_at(args, 16 * (self.args_tag >> 1)))
        places = [values + at if kind else args + 16 * i for i, (at, kind) in enumerate(entries)]
        return (c_void_p * len(places))(*places)


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        *(("grid_and_block", c_uint64 * 3), ("shared_bytes", c_uint), ("stream", c_void_p)),
        *(("attributes", c_char_p), ("num_attributes", c_uint)),
    )


def _launch_from_spec(compiled: Any) -> Launcher:
    """The host code only fills in a spec. The plugin's own launch of it would drop the status."""
    function, launch_kernel = c_void_p(compiled[0]), _driver().cuLaunchKernelEx
    host_code = c_uint64.from_address(compiled[2] + 8).value
    fill = ctypes.PYFUNCTYPE(None, c_void_p, c_char_p)(host_code)  # Too brief to give up the GIL.
    # A spec's heap memory cannot be freed from here, so each is reused, by one call at a time.
    idle: list[tuple[Any, ...]] = []

    def prepare(buffers: bytes) -> tuple[Any, ...]:
        fill(ctypes.byref(spec := _Spec()), buffers)
        # CUlaunchAttribute 4 is the cluster's shape, and 6 allows a dependent launch.
        wanted = [(4, *spec.cluster)] * bool(spec.cluster[0]) + [(6, 1, 0, 0)] * spec.dependent
        attributes = b"".join(struct.pack("i4x3I52x", *attribute) for attribute in wanted)
        config = _Config(spec.grid_and_block, spec.shared_bytes, 0, attributes, len(wanted))
        call = ctypes.byref(config), function, spec.parameters(), None
        return spec, ctypes.addressof(spec), spec.grid_and_block, config, call

    def launch(stream: int, buffers: bytes) -> None:
        try:
            spec, address, grid_and_block, config, call = state = idle.pop()
        except IndexError:
            spec, address, grid_and_block, config, call = state = prepare(buffers)
        else:
            spec.args_tag &= 1  # Empties the vectors, and keeps their storage.
            spec.values_tag &= 1
            fill(address, buffers)
        config.grid_and_block, config.stream = grid_and_block, stream
        status = launch_kernel(*call)
        idle.append(state)
        if status:
            raise _failure("launch a Mosaic kernel", status)

    return launch


#: How each release of the plugin launches what `MosaicGpuCompile` returns.
ABIS: dict[str, Callable[[Any], Launcher]] = {
    "0.11.2": _launch_by_plugin,
    "0.12.0": _launch_from_spec,
    "0.12.0.1": _launch_from_spec,
    "0.12.1": _launch_from_spec,
}


@functools.cache
def _installed() -> tuple[str, str] | None:
    """The plugin's module and release."""
    for cuda in ("cuda13", "cuda12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return f"jax_plugins.xla_{cuda}", importlib.metadata.version(f"jax-{cuda}-pjrt")
    return None


def obstacle() -> str | None:
    """Why kernels cannot be launched directly, or None if they can."""
    if (plugin := _installed()) is None:
        return "JAX's CUDA plugin is not installed"
    if plugin[1] not in ABIS:
        known = ", ".join(ABIS)
        return f"the launch ABI of JAX's CUDA plugin is known for {known}, not for {plugin[1]}"
    return None


@functools.cache
def versions() -> tuple[Any, ...]:
    """Those of everything outside jaxgdn that a lowered module depends on."""
    ptx = jax_private.ptx_version()
    return jax.__version__, importlib.metadata.version("jaxlib"), _installed(), ptx


def bind_thread(device: int) -> None:
    """Makes the device's context current on this thread, which torch does only when it must."""
    if getattr(_bound, "device", None) != device:
        context = c_void_p()
        status = _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        if status := status or _driver().cuCtxSetCurrent(context):
            raise _failure(f"enter the CUDA context of device {device}", status)
        _bound.device = device


@functools.lru_cache(maxsize=4096)
def load(module: bytes, device: int) -> Launcher:
    """Compiles a serialised Mosaic module, without the GIL. It stays on `device` for good."""
    if (plugin := _installed()) is None or plugin[1] not in ABIS:
        raise RuntimeError(obstacle())
    bind_thread(device)
    library = ctypes.CDLL(importlib.import_module(plugin[0])._get_library_path())
    library.MosaicGpuCompile.restype = ctypes.POINTER(c_void_p)
    if not (compiled := library.MosaicGpuCompile(module, len(module))):
        raise RuntimeError("JAX's CUDA plugin could not compile a Mosaic kernel")
    return ABIS[plugin[1]](compiled)
