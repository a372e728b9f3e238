"""Makes a backward pass raise where it reaches a kernel, instead of leaving a term out."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

NO_GRADIENTS = "jaxgdn's kernels have no gradients"


def without_gradient(result: Tensor, sources: list[Tensor]) -> Tensor:
    """`result`, which autograd then knows to depend on `sources`, and cannot differentiate."""
    if any(unpack_dual(x).tangent is not None for x in sources):
        _refuse_gradient(result)
    sources = [x for x in sources if x.requires_grad and torch.is_grad_enabled()]
    return _NoGradient.apply(result, *sources) if sources else result


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.types = [(x.shape, x.dtype) for x in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse_gradient(gradient)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.types)


@torch.library.custom_op("jaxgdn::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    """An op, because torch.compile traces the backward pass even if nobody runs it."""
    raise RuntimeError(f"{NO_GRADIENTS}: undo the patch, with patch.undo(), to differentiate")


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))
