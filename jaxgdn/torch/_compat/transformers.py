"""Runs the linear-attention layers of transformers' models on jaxgdn."""

import functools
import inspect
import types
from typing import Any, Self

import torch
from torch import Tensor, nn

from jaxgdn._models.families import FAMILIES, Family
from jaxgdn.torch._compat.conv import causal_conv1d_fn
from jaxgdn.torch._compat.gradients import NO_GRADIENTS, without_gradient
from jaxgdn.torch._compat.norm import rms_norm_gated
from jaxgdn.torch._ops.layer import fused_decode
from jaxgdn.torch._ops.recurrent import prefill

CLASSES = {family.module: family for family in FAMILIES.values() if family.module}
#: A layer with one of accelerate's hooks keeps its own `forward` under the second name.
FORWARD, HOOKED_FORWARD = "forward", "_old_forward"


class Patch:
    """The layers that `patch_transformers` changed. Leaving it as a context undoes it."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers

    def undo(self) -> None:
        """Restores the layers. A cache that was filled while patched stays usable."""
        for layer in self.layers:
            if HOOKED_FORWARD in vars(layer):
                vars(layer)[HOOKED_FORWARD] = types.MethodType(type(layer).forward, layer)
            else:
                vars(layer).pop(FORWARD, None)
        self.layers = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.undo()


def patch_transformers(model: nn.Module, *, backend: str = "auto") -> Patch:
    """Makes this model's Gated DeltaNet or KDA layers run on jaxgdn's kernels, for inference.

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
        raise ValueError(
            f"cannot patch `model`: {type(model).__name__} has no layer of {[*CLASSES]}"
        )
    for name, layer in layers.items():
        if cause := _obstacle(layer, CLASSES[type(layer).__name__]):
            raise ValueError(f"cannot patch `model`: its layer {name!r} {cause}")
    for layer in layers.values():
        vars(layer)[_forward_name(layer)] = functools.partial(_forward, layer, backend)
    return Patch(list(layers.values()))


def _forward_name(layer: nn.Module) -> str:
    return HOOKED_FORWARD if HOOKED_FORWARD in vars(layer) else FORWARD


def _obstacle(layer: Any, family: Family) -> str | None:
    import transformers

    forward = getattr(layer, _forward_name(layer))
    if getattr(forward, "__func__", None) is not type(layer).forward:
        return "is already patched, by jaxgdn or by another library"
    unknown = f"in transformers {transformers.__version__}"
    in_gates = ["A_log", "dt_bias", *(() if family.interleaved else family.a)]
    parts = [f"{family.gates}.{name}".lstrip(".") for name in in_gates]
    parts += [*family.qkv, *(() if family.interleaved else family.z), family.b]
    parts += ["conv1d", family.norm, family.out]
    owned = [f"{name}." for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    present = {*owned, *(f"{name}." for name, _ in layer.named_modules())}
    if missing := [part for part in parts if f"{part}." not in present]:
        return f"has no {missing[0]!r} {unknown}"
    # The kernels read the norm's weight themselves. The projections may hold whatever they like.
    read = tuple(f"{part}.weight." if part == family.norm else f"{part}." for part in parts)
    if strays := [name[:-1] for name in owned if not name.startswith(read)]:
        return f"has the unknown tensor {strays[0]!r} {unknown}"
    parameters = list(inspect.signature(forward).parameters)[:3]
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
    cache, family = cache_params if cache is None else cache, CLASSES[type(layer).__name__]
    if layer.training and torch.is_grad_enabled():
        raise RuntimeError(f"{NO_GRADIENTS}: call model.eval(), or undo the patch")
    if cache is not None and getattr(cache.layers[layer.layer_idx], "record_past", False):
        return type(layer).forward(layer, hidden_states, cache, attention_mask, **kwargs)
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    # accelerate brings in offloaded weights when their module is called, which these never are.
    modules = [getattr(layer, name) for name in ("conv1d", family.norm, family.gates) if name]
    hooked = [module for module in modules if hasattr(module, "_hf_hook")]
    for module in hooked:
        module._hf_hook.pre_forward(module)
    try:
        out = _mix(layer, family, hidden_states, cache, kwargs.get("cu_seq_lens_q"), backend)
    finally:
        for module in hooked:
            module._hf_hook.post_forward(module, ())
    return getattr(layer, family.out)(out.view(*hidden_states.shape[:2], -1))


def _mix(
    layer: Any, family: Family, x: Tensor, cache: Any, cu_seqlens: Tensor | None, backend: str
) -> Tensor:
    """All but the output projection. Options are the layer's own, whatever its config says."""
    (B, T, _), index = x.shape, layer.layer_idx
    continues = cache is not None and cache.has_previous_state(index, state_idx=0)
    if cu_seqlens is not None and cache is not None and (continues or B > 1):
        _check_unpacked(cu_seqlens, B, T)
        cu_seqlens = None

    holder, norm = getattr(layer, family.gates, layer), getattr(layer, family.norm)
    qkv, z, a, b = _project(layer, family, x)
    gates = holder.A_log.flatten(), holder.dt_bias.view(a.shape[1:])
    weight, bias = layer.conv1d.weight[:, 0], layer.conv1d.bias
    options: dict[str, Any] = {
        "eps": norm.variance_epsilon,
        "activation": getattr(norm, "activation", "silu"),
    }
    rule: dict[str, Any] = {
        "beta_scale": 2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0,
        "lower_bound": getattr(holder, "safe_gate_lower_bound", None),
        "backend": backend,
    }

    rows, width = B if cu_seqlens is None else len(cu_seqlens) - 1, weight.shape[1]
    slots = torch.arange(rows, dtype=torch.int32, device=x.device)
    kept, seen = None, qkv
    if cache is not None and cu_seqlens is not None:
        # The cache has one row, which goes to the last sequence that has tokens.
        kept = (cu_seqlens[1:] < cu_seqlens[-1]).sum()[None]
        seen = qkv.masked_fill(torch.arange(T, device=x.device)[:, None] < cu_seqlens[kept], 0)
    if cache is not None:
        inputs = cache.update_conv_state(
            seen.unflatten(0, (B, T)).mT, index, conv_kernel_size=width
        )
    if continues:
        conv_state = inputs[..., -T - width + 1 : -T].contiguous()
        # The cache holds [K, V] states. Ours are their transposed views, so this is no copy.
        pool = cache.layers[index].recurrent_states[0].mT.contiguous()
    else:
        K = layer.head_dim if family.kda else layer.head_k_dim
        conv_state = qkv.new_zeros(rows, len(weight), width - 1)
        pool = qkv.new_zeros(rows, *z.shape[1:], K, dtype=torch.float32)

    sources = [qkv, z, a, b, weight, *gates, norm.weight, conv_state, pool]
    sources += [] if bias is None else [bias]
    conv_state, pool = conv_state.detach(), pool.detach()  # The kernels write to these.
    with torch.no_grad():
        if continues and T == 1:
            tensors = qkv, z, a, b, weight, *gates, norm.weight, conv_state, pool, slots, bias
            out, _, _ = fused_decode(*tensors, **options | rule)
        else:
            if cu_seqlens is None:
                cu_seqlens = torch.arange(B + 1, dtype=torch.int32, device=x.device) * T
            history = torch.ones_like(slots, dtype=torch.bool)
            qkv = causal_conv1d_fn(
                qkv.T, weight, bias, conv_state, cu_seqlens, None, slots, history, backend=backend
            ).T
            out, _ = prefill(qkv, a, b, *gates, pool, slots, cu_seqlens, **rule)
            options |= {"is_rms_norm": True, "backend": backend}
            out = rms_norm_gated(x=out, weight=norm.weight, bias=None, z=z, **options)
    if cache is not None:
        pool = pool if kept is None else pool[kept]
        cache.update_recurrent_state(without_gradient(pool, sources).mT, index)
    return without_gradient(out, sources)


def _check_unpacked(cu_seqlens: Tensor, B: int, T: int) -> None:
    if cu_seqlens.tolist() != [T * row for row in range(B + 1)]:
        raise ValueError(
            "with a cache, `cu_seq_lens_q` can pack sequences only into one row of a first call: "
            "pass use_cache=False, or give each sequence a row"
        )


def _project(layer: Any, family: Family, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """qkv [tokens, C], z [tokens, HV, V], a [tokens, HV] or [tokens, HV, K], and b [tokens, HV]."""

    def through(owner: Any, stages: tuple[str, ...]) -> Tensor:
        return functools.reduce(lambda y, name: getattr(owner, name)(y), stages, x)

    parts, b = [getattr(layer, name)(x) for name in family.qkv], getattr(layer, family.b)(x)
    if family.interleaved:
        *parts, z, b, a = layer.fix_query_key_value_ordering(*parts, b)
    else:
        z, a = through(layer, family.z), through(getattr(layer, family.gates, layer), family.a)
    qkv = torch.cat([part.flatten(2) for part in parts], dim=-1) if len(parts) > 1 else parts[0]
    b = b.flatten(0, 1)
    a = a.reshape(*b.shape, -1) if family.kda else a.flatten(0, 1)
    return qkv.flatten(0, 1), z.reshape(*b.shape, -1), a, b
