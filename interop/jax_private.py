"""All that jaxgdn takes from JAX's private modules, or patches in JAX, apart from `plugin`'s ABI.

Nothing is looked up before it is used. Each function says what is lost where JAX has changed.
"""

import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax

_capability = contextvars.ContextVar[Any]("capability", default=None)
_lock = threading.RLock()


def _find(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def without_inner_refs(effects: Iterable[Any]) -> set[Any]:
    """Leaves out the effect of refs that begin and end inside a jaxpr.

    If it stayed, JAX would try to discharge those refs again, and fail to lower that kernel.
    """
    inner = _find("jax._src.core", "InternalMutableArrayEffect") or ()
    return {x for x in effects if not isinstance(x, inner)}


def lower_with_devices(primitive: Any) -> None:
    """Lets the lowering of `primitive` use `custom_partitioning`, which must know the devices.

    Otherwise that fails on a mesh with auto axes.
    """
    if (needy := _find("jax._src.dispatch", "prim_requires_devices_during_lowering")) is not None:
        needy.add(primitive)


@contextlib.contextmanager
def own_source_lines() -> Iterator[None]:
    """What a primitive's rule traces in here is known by its own lines, and not by the primitive's.

    Otherwise errors, profiles and the race detector name the same line for all of a kernel.
    """
    if (state := _find("jax._src.source_info_util", "_source_info_context")) is None:
        yield
        return
    outer, state.context = state.context, type(state.context)(None, state.context.name_stack)
    try:
        yield
    finally:
        state.context = outer


@contextlib.contextmanager
def lowering_for(capability: tuple[int, int] | None) -> Iterator[None]:
    """Has Mosaic choose its own instructions for this GPU, on this thread.

    Otherwise it asks JAX's default device, and takes a Hopper where that is no GPU.
    """
    _patch_mosaic()
    token = _capability.set(capability)
    try:
        yield
    finally:
        _capability.reset(token)


@functools.cache
def _patch_mosaic() -> None:
    utils = _find("jax.experimental.mosaic.gpu", "utils")
    if infer := getattr(utils, "_infer_arch", None):
        utils._infer_arch = lambda: _capability.get() or infer()
    # Lowering is only slower without this: it starts ptxas at each cast of narrow types.
    if ask := getattr(_extension(), "_get_ptxas_isa_version", None):
        _extension()._get_ptxas_isa_version = functools.cache(ask)


def _extension() -> Any:
    return _find("jax._src.lib.mosaic_gpu", "_mosaic_gpu_ext")


def ptx_version() -> int | None:
    """That of the assembler which Mosaic lowers for. Without it, a cache's key is less exact."""
    _patch_mosaic()
    return getattr(_extension(), "_get_ptxas_isa_version", lambda: None)()


@functools.cache
def _host() -> Any:
    """A CPU device whose client JAX does not know of. Asking JAX for one starts all of its own."""
    make = _find("jaxlib.xla_client", "make_cpu_client")
    return (make(num_devices=1).local_devices() if make else jax.devices("cpu"))[0]


@contextlib.contextmanager
def no_clients() -> Iterator[None]:
    """This thread may trace and lower in here, and JAX's GPU client is not started for that.

    That client has a thread that queries its streams every five seconds. CUDA forbids such a query
    while any thread captures a graph in torch's default mode, and fails the capture.
    """
    with _lock, jax.default_device(_host()):
        thread, local_devices = threading.get_ident(), jax.local_devices

        # Mosaic's lowering ignores the default device when it asks for the shared memory's size.
        def devices(*args: Any, **kwargs: Any) -> list[Any]:
            return [_host()] if threading.get_ident() == thread else local_devices(*args, **kwargs)

        jax.local_devices = devices
        try:
            yield
        finally:
            jax.local_devices = local_devices
