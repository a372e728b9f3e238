"""Keeps JAX from starting its GPU client for work that needs none.

That client has a thread that queries its streams every five seconds. CUDA forbids such a query
while any thread captures a graph in torch's default mode, and fails the capture.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jaxlib import xla_client

_lock = threading.RLock()


@functools.cache
def _host() -> Any:
    """A CPU device whose client JAX does not know of. Asking JAX for one starts all of its own."""
    client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]


@contextlib.contextmanager
def no_clients() -> Iterator[None]:
    """This thread may trace and lower in here, and JAX's clients are left as they were."""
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
