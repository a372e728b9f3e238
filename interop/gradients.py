"""Tells autograd of work that it cannot see, so that a backward pass raises where it reaches it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def tracked(tensors: Iterable[Any]) -> list[Tensor]:
    """Those that autograd now follows. Forward mode raises at once."""
    if forward_ad._current_level >= 0:
        tensors = [x for x in tensors if isinstance(x, Tensor)]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            _refuse(torch.empty(0))
    if not torch.is_grad_enabled():
        return []
    return [x for x in tensors if getattr(x, "requires_grad", False)]


def mark(results: Iterable[Any], sources: Sequence[Tensor]) -> None:
    """Has autograd take the floats among `results` for functions of the `tracked` `sources`.

    It writes none of their elements, so it launches nothing.
    """
    if not sources:
        return
    nothing = _NoGradient.apply(*sources)
    for x in results:
        if isinstance(x, Tensor) and x.is_floating_point() and not _is_inference(x):
            x.unsqueeze(-1)[..., :0].copy_(nothing)


def _is_inference(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_inference()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *sources: Tensor) -> Tensor:
        ctx.types = [(x.shape, x.dtype) for x in sources]
        return sources[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        never = _refuse(gradient)
        return tuple(never.to(dtype).expand(shape) for shape, dtype in ctx.types)


@torch.library.custom_op("jaxgdn::no_gradient", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    """An op, because torch.compile traces the backward pass even if nobody runs it."""
    raise RuntimeError(
        "this call of jaxgdn has no gradients. Only `gated_delta_rule`, "
        "`fla_chunk_gated_delta_rule`, the gated norms and patched models train, and they have "
        "no forward mode and no second derivatives. Call one of those, or detach the inputs"
    )


_refuse.register_fake(lambda gradient: gradient.new_empty(()))
