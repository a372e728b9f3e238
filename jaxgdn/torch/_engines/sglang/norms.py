"""Qwen3.5's gated norm, for the calls in which SGLang hands its backend the whole projections.

The model applies the norm to the output and the gate that come back, and would first copy that
gate. Our launch applies the norm, and returns a gate that the model's norm knows to be spent.
"""

from typing import Any

import torch
from torch import Tensor

from pallas_kernels.spec import GatedNorm


class Norm:
    def __init__(self, module: Any) -> None:
        self.module, forward = module, module.forward
        self.kind = GatedNorm(module.eps, module.activation.replace("swish", "silu"))
        # It is NaN, so that any other use of it would show.
        self._spent = module.weight.new_full((), torch.nan)

        def unless_spent(x: Tensor, z: Tensor | None = None) -> Tensor:
            return x if z is not None and z.stride(-1) == 0 else forward(x, z)

        module.forward = unless_spent

    def spent(self, z: Tensor) -> Tensor:
        return self._spent.expand(z.shape)


def by_layer(model: Any, layers: list[Any]) -> dict[Any, Norm]:
    """For each of the attention `layers` whose parent has a norm that ours can stand for."""
    parents = [x for x in model.modules() if getattr(x, "attn", None) in layers]
    return {x.attn: Norm(x.norm) for x in parents if _is_ours(getattr(x, "norm", None))}


def _is_ours(norm: Any) -> bool:
    return (
        type(norm).__module__.endswith(".layernorm_gated")
        and norm.norm_before_gate
        and norm.bias is None
        and norm.group_size is None
        and norm.activation in ("swish", "silu", "sigmoid")
    )
