"""Stand-ins for SGLang's functions, for the calls that its own backends and models still make.

Those are the norms, multi-item scoring, and verify where SGLang keeps its own buffers.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from jaxgdn.torch._compat.conv import causal_conv1d_fn, causal_conv1d_update
from jaxgdn.torch._compat.norm import fused_rms_norm_gated, rms_norm_gated
from jaxgdn.torch._compat.prefill import chunk_gated_delta_rule, fused_gdn_gating
from jaxgdn.torch._compat.verify import fused_sigmoid_gating_delta_rule_update
from jaxgdn.torch._engines import serving
from jaxgdn_plugins import SGLANG
from jaxgdn_plugins.sglang import Hook


def stand_ins() -> dict[str, Hook]:
    functions: dict[str, Callable[..., Any]] = {
        "conv_prefill": causal_conv1d_fn,
        "conv_update": causal_conv1d_update,
        "gating": fused_gdn_gating,
        "prefill": chunk_gated_delta_rule,
        "verify": fused_sigmoid_gating_delta_rule_update,
        "norm": rms_norm_gated,
        "fused_norm": fused_rms_norm_gated,
    }
    return {name: _or_the_original(function) for name, function in functions.items()}


def _or_the_original(ours: Callable[..., Any]) -> Hook:
    """Ours refuse a call before they write anything, so SGLang's own function can still make it."""
    refused: set[Hashable] = set()

    def hook(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if not (refused and _form(args, kwargs) in refused):
            try:
                return ours(*args, **kwargs, backend=serving.backend())
            except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
                if not refused:
                    serving.decline(SGLANG, f"A call of {original.__name__}", str(error))
                refused.add(_form(args, kwargs))
        return original(*args, **kwargs)

    return hook


def _form(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Enough of a call to know it again. Refusing it a second time would take a millisecond."""

    def form(x: Any) -> Hashable:
        if isinstance(x, torch.Tensor):
            return x.ndim, x.dtype, x.shape[-1:]
        return type(x) if isinstance(x, list) else x

    return tuple(kwargs), tuple(map(form, (*args, *kwargs.values())))
