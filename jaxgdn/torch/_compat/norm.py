"""SGLang's gated norms."""

from typing import Any

import torch
from torch import Tensor, nn

from interop import gradients
from jaxgdn._core.backends import BackendName
from jaxgdn._ops.norm.api import GATED_NORM, NORM, check_norm
from jaxgdn.torch._ops.bridges import differentiable, run
from pallas_kernels.spec import GatedNorm


def rms_norm_gated(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
    activation: str = "swish",
    backend: BackendName = "auto",
) -> Tensor:
    """SGLang's gated norm. As there, it is a LayerNorm unless `is_rms_norm` is set.

    `z` has the shape of `x`, or is [T, heads, V] for an `x` of [T heads, V].
    """
    shape, channels = x.shape, x.shape[-1]
    if z is not None and z.shape != shape and (z.ndim != 3 or shape != _merged(z)):
        raise AssertionError(f"`z` must have shape {tuple(shape)}, got {tuple(z.shape)}")
    size = channels if group_size is None else group_size
    if size < 1 or channels % size:
        raise AssertionError(f"`group_size` = {size} must divide the {channels} channels of `x`")
    [out] = differentiable(
        GATED_NORM,
        *_rows(x, z, size),
        *_weights(weight, bias, channels, size),
        norm=GatedNorm(eps, activation),
        centered=not is_rms_norm,
        gate_first=not norm_before_gate,
        backend=backend,
    )
    return out.view(shape)


def fused_rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    backend: BackendName = "auto",
) -> Any:
    """The work of `FusedRMSNormGated`, as `rms_norm_gated` of SGLang's `fused_norm_gate`."""
    shape, size = x.shape, x.shape[-1]
    if g.shape[-1] != size or g.numel() != x.numel():
        raise AssertionError(f"`g` must have the rows of `x` {tuple(shape)}, got {tuple(g.shape)}")
    if residual is not None and residual.shape != shape:
        raise AssertionError(f"`residual` must be {tuple(shape)}, got {tuple(residual.shape)}")
    weights = _weights(weight, bias, size, size)
    options: dict[str, Any] = {"norm": GatedNorm(eps, activation), "backend": backend}
    if residual is None and not prenorm:
        values, gates = _rows(x, g, size)
        if gradients.tracked([x, g, weight, bias]):  # The backward pass needs the old values.
            values.copy_(differentiable(GATED_NORM, values.clone(), gates, *weights, **options)[0])
        else:
            run(NORM, values, gates, *weights, out=values, **options)
        return values.view(shape)
    total = x.to(torch.float32, copy=True) if residual is None else x.float() + residual
    dtype = (torch.float32 if residual_in_fp32 else x.dtype) if residual is None else residual.dtype
    x.copy_(differentiable(GATED_NORM, *_rows(total, g, size), *weights, **options)[0].view(shape))
    return (x, total.to(dtype)) if prenorm else x


class FusedRMSNormGated(nn.Module):
    """SGLang's module of this name: RMSNorm(x + residual) * weight * activation(g).

    As there, the result overwrites `x`. With `prenorm` it comes with the norm's input.
    """

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        check_norm(GatedNorm(eps, activation))
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation, self.backend = eps, activation, backend
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight, self.bias = nn.Parameter(ones) if elementwise_affine else None, None

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        more = self.activation, residual, prenorm, residual_in_fp32, self.eps
        return fused_rms_norm_gated(x, g, self.weight, self.bias, *more, backend=self.backend)


def _merged(z: Tensor) -> tuple[int, int]:
    return z.shape[0] * z.shape[1], z.shape[2]


def _rows(x: Tensor, z: Tensor | None, size: int) -> tuple[Tensor, Tensor | None]:
    """Both as [tokens, groups, size]. A strided gate keeps its heads, or it would be copied."""
    groups = x.shape[-1] // size
    if z is not None and groups == 1 and z.ndim > 2 and not z.is_contiguous():
        groups = z.shape[-2]
    return x.reshape(-1, groups, size), None if z is None else z.reshape(-1, groups, size)


def _weights(weight: Tensor | None, bias: Tensor | None, channels: int, size: int) -> list[Any]:
    for name, y in (("weight", weight), ("bias", bias)):
        if y is not None and y.shape != (channels,):
            raise AssertionError(f"`{name}` must have shape {(channels,)}, got {tuple(y.shape)}")
    return [None if y is None else y.view(-1, size) for y in (weight, bias)]
