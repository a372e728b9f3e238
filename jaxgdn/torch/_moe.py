"""MoE routing on tensors, with SGLang's signatures."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn._ops import moe as ops
from jaxgdn._ops.moe import Routing
from jaxgdn.torch._bridge import Bridge, Options
from jaxgdn.torch._call import Buckets, Tensors

SORT = {"num_experts": "int", "is_ep": "bool", "wide": "bool"}
GATING = {"top_k": "int", "scoring": "str", "renormalize": "bool", "scale": "float"}
ORDER = ["expert_offsets", "src2dst"]


def _buckets(*names: str) -> Buckets:
    """A decode batch gets a kernel of its own size, which saves a launch."""
    return Buckets(names, exact_up_to=256, rows={"expert_offsets": lambda *_: None})


def _gating(x: Tensors, options: Options) -> tuple[Tensors, Options]:
    return x, {"gating": ops.make_gating(**options)}


def _moving(
    operation: Any, names: tuple[str, ...], options: Options, returns: list[str]
) -> list[Bridge]:
    """One that returns new `outputs`, and one that fills the caller's."""
    tensors, buckets = " ".join(names), _buckets(*names)
    return [
        Bridge(
            operation.name,
            operation,
            tensors,
            options,
            returns=["outputs", *returns],
            buckets=buckets,
        ),
        Bridge(
            f"{operation.name}_into",
            operation,
            f"{tensors} outputs",
            options,
            returns=returns,
            into=["outputs"],
            buckets=buckets,
        ),
    ]


_PREPARE = Bridge(
    "moe_permute_prepare",
    ops.PREPARE,
    "topk_ids",
    SORT,
    returns=ORDER,
    buckets=_buckets("topk_ids"),
)
_GATING, _ROUTE = (
    Bridge(
        op.name,
        op,
        "logits bias?",
        GATING,
        returns=returns,
        adapt=_gating,
        buckets=_buckets("logits"),
    )
    for op, returns in ((ops.GATING, Routing._fields[:2]), (ops.ROUTE, Routing._fields))
)
_PERMUTE = _moving(ops.PERMUTE, ("inputs", "topk_ids"), SORT, ORDER)
_UNPERMUTE = _moving(ops.UNPERMUTE, ("topk_weights", "inputs", "src2dst"), {"scale": "float"}, [])


def moe_permute_prepare(
    topk_ids: Tensor,
    num_experts: int,
    use_int64_offset: bool = False,
    is_ep: bool = False,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.moe_permute_prepare`. int64 offsets do not need JAX's x64 mode."""
    ids = torch.atleast_1d(topk_ids).contiguous()
    offsets, src2dst = _PREPARE(ids, num_experts, is_ep, use_int64_offset, backend, False)
    return _offsets(offsets), src2dst


def topk_gating(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.topk_gating`."""
    return _GATING(logits, bias, top_k, scoring, renormalize, scale, backend, False)


def route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    backend: str = "auto",
) -> Routing:
    """`jaxgdn.route`."""
    return Routing(*_ROUTE(logits, bias, top_k, scoring, renormalize, scale, backend, False))


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    correction_bias: Tensor | None = None,
    scoring_func: str = "softmax",
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool = False,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`topk_gating` with SGLang's signature. As there, softmax ignores the bias and the factor."""
    if len(hidden_states) != len(gating_output):
        counts = f"{len(hidden_states)} tokens and `gating_output` {len(gating_output)}"
        raise AssertionError(f"`hidden_states` has {counts}")
    bias, scale = None, 1.0
    if scoring_func == "sigmoid":
        bias = correction_bias
        if apply_routed_scaling_factor_on_output and routed_scaling_factor is not None:
            scale = routed_scaling_factor
    return _GATING(gating_output, bias, topk, scoring_func, renormalize, scale, backend, False)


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
    tensors = inputs, topk_ids.contiguous()
    options = num_experts, is_ep, use_int64_offset, backend, False
    if outputs is None:
        outputs, offsets, src2dst = _PERMUTE[0](*tensors, *options)
    else:
        _check_outputs(outputs, inputs, topk_ids.numel())
        offsets, src2dst = _PERMUTE[1](*tensors, outputs, *options)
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
    if topk_ids.shape != topk_weights.shape:
        ops.unpermute_scale(topk_ids, topk_weights, None)
    scale = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    if outputs is None:
        return _UNPERMUTE[0](topk_weights, inputs, src2dst, scale, backend, False)
    _check_outputs(outputs, inputs, len(topk_ids))
    _UNPERMUTE[1](topk_weights, inputs, src2dst, outputs, scale, backend, False)
    return outputs


def _check_outputs(outputs: Tensor, inputs: Tensor, rows: int) -> None:
    got = tuple(outputs.shape), outputs.dtype, outputs.device
    needs = (rows, inputs.shape[-1]), inputs.dtype, inputs.device
    if got != needs:
        raise AssertionError(f"`outputs` must have the shape, dtype and device {needs}, got {got}")


def _offsets(offsets: Tensor) -> Tensor:
    """Kernels write an int64 as two int32."""
    return offsets.view(torch.int64)[:, 0] if offsets.ndim == 2 else offsets
