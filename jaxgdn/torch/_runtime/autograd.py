"""Makes a pair of operations a function that autograd can differentiate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interop import gradients
from jaxgdn._core.differentiable import Differentiable
from jaxgdn.torch._runtime.bridge import Bridge, is_traced
from jaxgdn.torch._runtime.plan import Tensors


class Autograd:
    """An eager call is an autograd function around the launches. A traced one is the custom op."""

    def __init__(self, pair: Differentiable, forward: Bridge, backward: Bridge) -> None:
        self.pair, self.forward, self.backward = pair, forward, backward
        ours, theirs = (
            [x.name for x in bridge.signature.fields[bridge.operand_count :]]
            for bridge in (self.forward, self.backward)
        )
        #: Where the forward call has each of the backward one's settings.
        self._places = [*map(ours.index, theirs), -2, -1]
        forward.custom_op.register_autograd(self._pull_back_op, setup_context=self._keep_op)

    def run(self, operands: Any, options: Any, backend: str, deterministic: bool) -> Sequence[Any]:
        forward, count = self.forward, self.forward.operand_count
        flat = forward.signature.flatten(operands, {**options, "keeps": True})
        if isinstance(flat[0], Tensor) and not flat[0].numel():
            backend = "xla"  # There is nothing to launch, but states may have to be passed on.
        tensors, settings = flat[:count], (*flat[count:], backend, deterministic)
        if not gradients.tracked(tensors):
            results = forward.run(operands, {**options, "keeps": False}, backend, deterministic)
        elif is_traced(tensors):
            results = _several(forward.custom_op(*tensors, *settings))
        else:
            results = _Launched.apply(self, settings, *tensors)
        return results[: self.pair.output_count]

    def keep(self, ctx: Any, tensors: Tensors, settings: Sequence[Any], kept: Tensors) -> None:
        ctx.settings = tuple(settings[i] for i in self._places)
        ctx.save_for_backward(*tensors, *kept)

    def pull_back(self, ctx: Any, d_outputs: Sequence[Tensor]) -> list[Any]:
        """Each stride of a gradient would be another kernel to compile, so they are made dense."""
        saved = ctx.saved_tensors
        results = self.backward.call([*saved, *(x.contiguous() for x in d_outputs)], ctx.settings)
        return self.pair.gradients(torch, saved[: self.forward.operand_count], _present(results))

    def _keep_op(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        count, kept = self.forward.operand_count, _several(output)[self.pair.output_count :]
        ctx.mark_non_differentiable(*kept)
        self.keep(ctx, inputs[:count], inputs[count:], _present(kept))

    def _pull_back_op(self, ctx: Any, *d_results: Tensor) -> tuple[Any, ...]:
        found = self.pull_back(ctx, d_results[: self.pair.output_count])
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


class _Launched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Autograd, settings: tuple[Any, ...], *tensors: Any) -> Any:
        results, count = owner.forward.call(tensors, settings), owner.pair.output_count
        ctx.owner = owner
        owner.keep(ctx, tensors, settings, results[count:])
        # Autograd would refuse the caller a write to a view that was made in here.
        return tuple(x.detach() if x._is_view() else x for x in results[:count])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.owner.pull_back(ctx, d_outputs)


def _several(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _present(results: Tensors) -> list[Any]:
    """A custom op returns an empty vector for None."""
    return [None if x is None or x.shape == (0,) else x for x in results]
