"""Runs the linear-attention layers of transformers' Qwen3-Next and Qwen3.5 models on jaxgdn."""

import functools
import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from jaxgdn.torch._compat.conv import causal_conv1d_fn
from jaxgdn.torch._compat.norm import rms_norm_gated
from jaxgdn.torch._ops.layer import fused_decode
from jaxgdn.torch._ops.recurrent import prefill

CLASSES = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
SHARED = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "layer_idx", "head_k_dim", "head_v_dim")
INTERLEAVED = ("in_proj_qkvz", "in_proj_ba", "fix_query_key_value_ordering")
SEPARATE = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
NO_GRADIENTS = "jaxgdn's kernels have no gradients"


class Patch:
    """The layers that `patch_transformers` changed. Leaving it as a context undoes it."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers

    def undo(self) -> None:
        """Restores the layers. A cache that was filled while patched stays usable."""
        for layer in self.layers:
            vars(layer).pop("forward", None)
        self.layers = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.undo()


def patch_transformers(model: nn.Module, *, backend: str = "auto") -> Patch:
    """Makes this model's Gated DeltaNet layers run on jaxgdn's kernels, for inference.

    No class, weight or other model changes. A cache that records its past to be rolled back, as
    in assisted generation, goes through the layer's own code. The kernels have no gradients, so a
    backward pass that reaches them raises.

    Raises:
      ValueError: With the cause, if the model cannot be patched. It is then left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch module, got {type(model).__name__}")
    layers = {name: m for name, m in model.named_modules() if type(m).__name__ in CLASSES}
    if not layers:
        raise ValueError(f"cannot patch `model`: {type(model).__name__} has no layer of {CLASSES}")
    for name, layer in layers.items():
        if cause := _obstacle(layer):
            raise ValueError(f"cannot patch `model`: its layer {name!r} {cause}")
    for layer in layers.values():
        layer.forward = functools.partial(_forward, layer, backend)
    return Patch(list(layers.values()))


def _obstacle(layer: Any) -> str | None:
    import transformers

    if "forward" in vars(layer):
        return "is already patched, by jaxgdn or by hooks such as accelerate's"
    unknown = f"in transformers {transformers.__version__}"
    projections = INTERLEAVED if hasattr(layer, INTERLEAVED[0]) else SEPARATE
    if missing := [name for name in SHARED + projections if not hasattr(layer, name)]:
        return f"has no {missing[0]!r} {unknown}"
    parameters = list(inspect.signature(layer.forward).parameters)[:3]
    if parameters not in [
        ["hidden_states", c, "attention_mask"] for c in ("cache", "cache_params")
    ]:
        return f"takes {parameters} {unknown}"
    if not hasattr(transformers.Cache, "update_recurrent_state"):
        return f"has a cache without `update_recurrent_state` {unknown}"
    if layer.activation not in ("silu", "swish"):
        return f"uses the activation {layer.activation!r}, and the kernels have only SiLU"
    return None


def _forward(
    layer: Any,
    backend: str,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,
    **kwargs: Any,
) -> Tensor:
    cache = cache_params if cache is None else cache
    if layer.training and torch.is_grad_enabled():
        raise RuntimeError(f"{NO_GRADIENTS}: call model.eval(), or undo the patch")
    held = None if cache is None else cache.layers[layer.layer_idx]
    if getattr(held, "record_past", False):
        return type(layer).forward(layer, hidden_states, cache, attention_mask, **kwargs)
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    B, T, _ = hidden_states.shape
    qkv, z, a, b = _project(layer, hidden_states)
    weight, bias, gates = layer.conv1d.weight[:, 0], layer.conv1d.bias, (layer.A_log, layer.dt_bias)
    width, eps = weight.shape[1], layer.norm.variance_epsilon
    activation = getattr(layer.norm, "activation", "silu")

    cu_seqlens = kwargs.get("cu_seq_lens_q") if cache is None else None  # Packed, without padding.
    rows = B if cu_seqlens is None else len(cu_seqlens) - 1
    slots = torch.arange(rows, dtype=torch.int32, device=qkv.device)
    continues = held is not None and cache.has_previous_state(layer.layer_idx, state_idx=0)
    if held is not None:
        inputs = cache.update_conv_state(
            qkv.unflatten(0, (B, T)).mT, layer.layer_idx, conv_kernel_size=width
        )
    if held is not None and continues:
        conv_state = inputs[..., -T - width + 1 : -T].contiguous()
        # The cache holds [K, V] states. Ours are their transposed views, so this is no copy.
        pool = held.recurrent_states[0].mT.contiguous()
    else:
        conv_state = qkv.new_zeros(rows, len(weight), width - 1)
        pool = qkv.new_zeros(rows, *z.shape[1:], layer.head_k_dim, dtype=torch.float32)

    sources = [qkv, z, a, b, weight, *gates, layer.norm.weight, conv_state, pool]
    sources += [] if bias is None else [bias]
    conv_state, pool = conv_state.detach(), pool.detach()  # The kernels write to these.
    with torch.no_grad():
        if continues and T == 1:
            tensors = qkv, z, a, b, weight, *gates, layer.norm.weight, conv_state, pool, slots, bias
            out, _, _ = fused_decode(*tensors, eps=eps, activation=activation, backend=backend)
        else:
            if cu_seqlens is None:
                cu_seqlens = torch.arange(B + 1, dtype=torch.int32, device=qkv.device) * T
            history = torch.ones_like(slots, dtype=torch.bool)
            qkv = causal_conv1d_fn(
                qkv.T, weight, bias, conv_state, cu_seqlens, None, slots, history, backend=backend
            ).T
            out, _ = prefill(qkv, a, b, *gates, pool, slots, cu_seqlens, backend=backend)
            norm = {"eps": eps, "activation": activation, "is_rms_norm": True, "backend": backend}
            out = rms_norm_gated(x=out, weight=layer.norm.weight, bias=None, z=z, **norm)
    out = _without_gradient(out, sources)
    if held is not None:
        cache.update_recurrent_state(_without_gradient(pool, sources).mT, layer.layer_idx)
    return layer.out_proj(out.view(B, T, -1))


def _without_gradient(result: Tensor, sources: list[Tensor]) -> Tensor:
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


def _project(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """qkv [tokens, C], z [tokens, HV, V], and a and b [tokens, HV]."""
    if hasattr(layer, INTERLEAVED[0]):
        projected = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
        *parts, z, b, a = layer.fix_query_key_value_ordering(*projected)
        qkv = torch.cat([part.flatten(2) for part in parts], dim=-1)
    else:
        qkv, z, a, b = (getattr(layer, name)(hidden_states) for name in SEPARATE)
    tokens = len(qkv) * qkv.shape[1]
    return (
        qkv.flatten(0, 1),
        z.reshape(tokens, -1, layer.head_v_dim),
        a.flatten(0, 1),
        b.flatten(0, 1),
    )
