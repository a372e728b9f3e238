"""MoE routing on tensors, with SGLang's signatures."""

import torch
from torch import Tensor

from jaxgdn._core.backends import BackendName
from jaxgdn._ops.moe import api as ops
from jaxgdn.torch._ops.bridges import run
from pallas_kernels.spec import Sorting


def moe_permute_prepare(
    topk_ids: Tensor,
    num_experts: int,
    use_int64_offset: bool = False,
    is_ep: bool = False,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.moe_permute_prepare`. int64 offsets do not need JAX's x64 mode."""
    sorting = Sorting(num_experts, is_ep, use_int64_offset)
    offsets, src2dst = run(ops.PREPARE, torch.flatten(topk_ids), sorting=sorting, backend=backend)
    return _offsets(offsets), src2dst


def moe_permute(
    inputs: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    use_int64_offset: bool = False,
    is_ep: bool = False,
    outputs: Tensor | None = None,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """`jaxgdn.moe_permute`, into `outputs` if that is given."""
    sorting = Sorting(num_experts, is_ep=True, wide=use_int64_offset)
    if outputs is not None:
        _check_outputs(outputs, inputs, topk_ids.numel())
    rows, offsets, src2dst = run(
        ops.PERMUTE, inputs, topk_ids, out=outputs, sorting=sorting, backend=backend
    )
    return rows, src2dst, _offsets(offsets)


def moe_unpermute(
    inputs: Tensor,
    src2dst: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    routed_scaling_factor: float | None = None,
    outputs: Tensor | None = None,
    *,
    backend: BackendName = "auto",
) -> Tensor:
    """`jaxgdn.moe_unpermute`, into `outputs` if that is given."""
    operands = topk_weights, inputs, src2dst
    factor = ops.unpermute_factor(topk_ids, topk_weights, routed_scaling_factor)
    if outputs is not None:
        _check_outputs(outputs, inputs, len(topk_ids))
    return run(
        ops.UNPERMUTE, *operands, out=outputs, routed_scaling_factor=factor, backend=backend
    )[0]


def _check_outputs(outputs: Tensor, inputs: Tensor, rows: int) -> None:
    got = tuple(outputs.shape), outputs.dtype, outputs.device
    needs = (rows, inputs.shape[-1]), inputs.dtype, inputs.device
    if got != needs:
        raise AssertionError(f"`outputs` must have the shape, dtype and device {needs}, got {got}")


def _offsets(offsets: Tensor) -> Tensor:
    """Kernels write an int64 as two int32."""
    return offsets.view(torch.int64)[:, 0] if offsets.ndim == 2 else offsets
