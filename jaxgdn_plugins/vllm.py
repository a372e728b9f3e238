"""The entry point in `vllm.general_plugins`.

vLLM swaps a layer's class for one that is registered under its name. Ours are made only when a
worker builds such a layer, because they need JAX and the modules of vLLM's kernels.
"""

import functools
import sys
from typing import Any

from jaxgdn_plugins import VLLM, is_on, nothing_hooked, refuse_int8, say_once

#: The base class of vLLM's GDN and KDA layers.
LINEAR_ATTENTION = "GatedDeltaNetAttention"
#: A model builds this after its layers.
LAST = "LogitsProcessor"


def register() -> None:
    if is_on():
        try:
            _watch_layers()
            if VLLM.is_tested():
                _watch_config()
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


@functools.cache
def _watch_config() -> None:
    """vLLM sizes its pages from this, so replay must be chosen before any layer exists."""
    from vllm.config import VllmConfig

    update = VllmConfig.try_verify_and_update_config

    def with_replay(config: Any) -> None:
        model, cache = config.model_config, config.cache_config
        is_gdn = hasattr(getattr(model, "hf_text_config", None), "linear_num_value_heads")
        if is_gdn and not (getattr(model, "config_updated", False) or cache.use_replayssm):
            if reason := _replay_obstacle(config):
                say_once(f"vLLM will decode without replay, because {reason}")
            cache.use_replayssm = not reason
        update(config)

    VllmConfig.try_verify_and_update_config = with_replay


def _replay_obstacle(config: Any) -> str | None:
    from vllm import envs
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator
    from vllm.platforms import current_platform

    model, mamba, transfer = config.model_config, config.mamba_config, config.kv_transfer_config
    dtypes = MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        model.dtype, "auto", "float32", True
    )
    obstacles = {
        "of --no-use-replayssm": "--no-use-replayssm" in sys.argv,
        "there is no NVIDIA GPU": not current_platform.is_cuda(),
        "it has no rings for this model": not model.supports_replayssm
        or getattr(model.hf_text_config, "linear_allow_neg_eigval", False),
        "this release rounds its rings to 16 bits": dtypes[2] != dtypes[1],
        "it speculates": config.speculative_config is not None,
        "of VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "of its KV connector": transfer is not None or config.cache_config.kv_offloading_size,
        "of --mamba-backend": mamba.backend.value != "triton",
        "of its stochastic rounding": mamba.enable_stochastic_rounding,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _take_over(cls: type) -> None:
    try:
        from jaxgdn.torch._engines.vllm import layers

        obstacle = layers.take_over(cls)
        refuse_int8("vLLM's prefix cache reads a running request's page itself")
    except Exception as error:
        obstacle = f"of {error!r}"
    if obstacle:
        nothing_hooked(VLLM, obstacle)
