"""The entry point in `vllm.general_plugins`.

vLLM swaps a layer's class for one that is registered under its name. Ours are made only when a
worker builds such a layer, because they need JAX and the modules of vLLM's kernels.
"""

import functools
from typing import Any

from jaxgdn_plugins import VLLM, nothing_hooked, should_hook

#: The base class of vLLM's GDN and KDA layers.
LINEAR_ATTENTION = "GatedDeltaNetAttention"
#: A model builds this after its layers.
LAST = "LogitsProcessor"


def register() -> None:
    if should_hook(VLLM):
        try:
            _watch_layers()
        except Exception as error:  # It would stop the server.
            nothing_hooked(VLLM, f"of {error!r}")


@functools.cache
def _watch_layers() -> None:
    from vllm.model_executor.custom_op import PluggableLayer

    new, met = PluggableLayer.__new__, set()

    def watched(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls not in met and any(base.__name__ == LINEAR_ATTENTION for base in cls.__mro__):
            met.add(cls)
            _take_over(cls)
        elif cls.__name__ == LAST and not met:
            nothing_hooked(VLLM, "this worker's model has no GDN or KDA layer")
        return new(cls, *args, **kwargs)

    PluggableLayer.__new__ = staticmethod(watched)


def _take_over(cls: type) -> None:
    try:
        from jaxgdn.torch._engines.vllm import layers

        obstacle = layers.take_over(cls)
    except Exception as error:
        obstacle = f"of {error!r}"
    if obstacle:
        nothing_hooked(VLLM, obstacle)
