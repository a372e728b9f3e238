"""MoE routing on tensors, with SGLang's signatures."""

import torch
from torch import Tensor

from jaxgdn._ops.moe import api as ops
from jaxgdn._ops.moe.api import Routing
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import Gating, Sorting

_PREPARE, _GATING, _ROUTE = map(Bridge, (ops.PREPARE, ops.GATING, ops.ROUTE))
_PERMUTE, _UNPERMUTE = map(Bridge, (ops.PERMUTE, ops.UNPERMUTE))
_PERMUTE_INTO = Bridge(ops.PERMUTE, "moe_permute_into", into="outputs")
_UNPERMUTE_INTO = Bridge(ops.UNPERMUTE, "moe_unpermute_into", into="outputs")


def moe_permute_prepare(
    topk_ids: Tensor,
    num_experts: int,
    use_int64_offset: bool = False,
    is_ep: bool = False,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.moe_permute_prepare`. int64 offsets do not need JAX's x64 mode."""
    sorting = Sorting(num_experts, is_ep, use_int64_offset)
    offsets, src2dst = _PREPARE(torch.flatten(topk_ids), sorting=sorting, backend=backend)
    return _offsets(offsets), src2dst


def topk_gating(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int | None = None,
    top_groups: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.topk_gating`."""
    gating = Gating(top_k, scoring, renormalize, scale, groups, top_groups)
    weights, ids = _GATING(logits, bias, gating=gating, backend=backend)
    return weights, ids


def route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int | None = None,
    top_groups: int | None = None,
    backend: str = "auto",
) -> Routing:
    """`jaxgdn.route`."""
    gating = Gating(top_k, scoring, renormalize, scale, groups, top_groups)
    return Routing(*_ROUTE(logits, bias, gating=gating, backend=backend))


def moe_permute(
    inputs: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    use_int64_offset: bool = False,
    is_ep: bool = False,
    outputs: Tensor | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """`jaxgdn.moe_permute`, into `outputs` if that is given."""
    sorting = Sorting(num_experts, is_ep=True, wide=use_int64_offset)
    if outputs is None:
        outputs, offsets, src2dst = _PERMUTE(inputs, topk_ids, sorting=sorting, backend=backend)
    else:
        _check_outputs(outputs, inputs, topk_ids.numel())
        offsets, src2dst = _PERMUTE_INTO(
            inputs, topk_ids, out=outputs, sorting=sorting, backend=backend
        )
    return outputs, src2dst, _offsets(offsets)


def moe_unpermute(
    inputs: Tensor,
    src2dst: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    routed_scaling_factor: float | None = None,
    outputs: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """`jaxgdn.moe_unpermute`, into `outputs` if that is given."""
    operands = topk_weights, inputs, src2dst
    factor = ops.unpermute_factor(topk_ids, topk_weights, routed_scaling_factor)
    if outputs is None:
        return _UNPERMUTE(*operands, routed_scaling_factor=factor, backend=backend)[0]
    _check_outputs(outputs, inputs, len(topk_ids))
    _UNPERMUTE_INTO(*operands, out=outputs, routed_scaling_factor=factor, backend=backend)
    return outputs


def _check_outputs(outputs: Tensor, inputs: Tensor, rows: int) -> None:
    got = tuple(outputs.shape), outputs.dtype, outputs.device
    needs = (rows, inputs.shape[-1]), inputs.dtype, inputs.device
    if got != needs:
        raise AssertionError(f"`outputs` must have the shape, dtype and device {needs}, got {got}")


def _offsets(offsets: Tensor) -> Tensor:
    """Kernels write an int64 as two int32."""
    return offsets.view(torch.int64)[:, 0] if offsets.ndim == 2 else offsets
