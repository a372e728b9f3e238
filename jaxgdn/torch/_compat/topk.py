"""Top-k gating on tensors, with SGLang's signatures."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn._core.backends import BackendName
from jaxgdn.torch._ops.functions import TORCH


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    correction_bias: Tensor | None = None,
    scoring_func: str = "softmax",
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool = False,
    num_fused_shared_experts: int = 0,
    packed_out: Tensor | None = None,
    num_token_non_padded: Tensor | None = None,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """`topk_gating` with SGLang's signature.

    As in SGLang on CUDA, `num_fused_shared_experts` is ignored, softmax ignores the bias and the
    factor, and sigmoid ignores `packed_out`.

    Args:
      packed_out: int32 [tokens, topk]. It receives each id above its weight's bfloat16 bits.
      num_token_non_padded: With `packed_out`, the rows from this one on get id -1 and weight 0.
    """
    _check_tokens(hidden_states, gating_output)
    options: dict[str, Any] = {"scoring": scoring_func, "renormalize": renormalize}
    if scoring_func == "sigmoid":
        scale = _scale(routed_scaling_factor, apply_routed_scaling_factor_on_output)
        options |= {"bias": correction_bias, "scale": scale}
    weights, ids = TORCH.topk_gating(gating_output, topk, **options, backend=backend)
    if packed_out is None or scoring_func == "sigmoid":
        return weights, ids
    got, needs = ((tuple(x.shape), x.dtype, x.device) for x in (packed_out, ids))
    if got != needs:
        raise ValueError(f"`packed_out` must have the shape, dtype and device {needs}, got {got}")
    if num_token_non_padded is not None:
        padding = torch.arange(len(ids), device=ids.device)[:, None] >= num_token_non_padded
        weights, ids = weights.masked_fill(padding, 0), ids.masked_fill(padding, -1)
    packed_out.copy_(ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF)
    return weights, ids


def biased_grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool | None = False,
    dp_pad_rows: Any = None,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """`topk_gating` by sigmoid and within the best groups, with SGLang's signature.

    Args:
      num_fused_shared_experts: How many of the `topk` columns are shared experts. They come last,
        with the ids after the routed ones, and with a weight that is 1 once the factor is applied.
      dp_pad_rows: Left unmarked, which tells SGLang to mask those rows itself.
    """
    _check_tokens(hidden_states, gating_output)
    shared, factor = num_fused_shared_experts, routed_scaling_factor
    if not 0 <= shared < max(topk, 1):
        raise ValueError(f"`num_fused_shared_experts` = {shared} must be below `topk` = {topk}")
    weights, ids = TORCH.topk_gating(
        gating_output,
        topk - shared,
        correction_bias,
        scoring="sigmoid",
        renormalize=renormalize,
        scale=_scale(factor, apply_routed_scaling_factor_on_output),
        groups=num_expert_group,
        top_groups=1 if num_expert_group == 1 and topk_group is None else topk_group,
        backend=backend,
    )
    if not shared:
        return weights, ids
    tokens, experts = gating_output.shape
    weight = 1.0 if apply_routed_scaling_factor_on_output or not factor else 1 / factor
    more = torch.arange(experts, experts + shared, dtype=ids.dtype, device=ids.device)
    return (
        torch.cat([weights, weights.new_full((tokens, shared), weight)], dim=1),
        torch.cat([ids, more.expand(tokens, shared)], dim=1),
    )


def _check_tokens(hidden_states: Tensor, gating_output: Tensor) -> None:
    if len(hidden_states) != len(gating_output):
        counts = f"{len(hidden_states)} tokens and `gating_output` {len(gating_output)}"
        raise AssertionError(f"`hidden_states` has {counts}")


def _scale(factor: float | None, applied: bool | None) -> float:
    return factor if applied and factor is not None else 1.0
