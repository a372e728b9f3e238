"""The `forward` of a patched transformers layer. Options are the layer's, not its config's.

The projections are always called as modules. The kernels do the work of the norm and of KDA's
forget gate, unless a hook or a replacement may have changed what that module gives.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from interop import gradients
from jaxgdn._models.families import Family
from jaxgdn.torch._compat.conv import causal_conv1d_fn
from jaxgdn.torch._compat.norm import rms_norm_gated
from jaxgdn.torch._compat.transformers_cache import Entry
from jaxgdn.torch._compat.transformers_packing import offsets
from jaxgdn.torch._ops.layer import fused_decode
from jaxgdn.torch._ops.recurrent import decode, prefill

#: A module with one of accelerate's hooks keeps its own `forward` under this name.
HOOKED_FORWARD = "_old_forward"


class Plan(NamedTuple):
    family: Family
    #: The `forward` functions of submodules that compute what the kernels do.
    plain_forwards: tuple[Any, ...]
    backend: str


class Inputs(NamedTuple):
    """Those of the conv and the recurrence. The first three have a row for each token."""

    qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor


def is_plain(module: Any, plan: Plan) -> bool:
    """Whether a call of the module would run transformers' code for it, and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks
    if any((*hooks, torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)):
        return False
    is_placed = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    runs = getattr(module, HOOKED_FORWARD if is_placed else "forward")
    return getattr(runs, "__func__", None) in plan.plain_forwards


def forward(
    layer: Any,
    plan: Plan,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,
    **kwargs: Any,
) -> Tensor:
    cache, family = cache_params if cache is None else cache, plan.family
    if layer.training and torch.is_grad_enabled():
        raise RuntimeError(f"{gradients.NO_GRADIENTS}: call model.eval(), or undo the patch")
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    parts = [name for name in (family.norm, family.gates) if name]
    skipped = ["conv1d", *(name for name in parts if is_plain(getattr(layer, name), plan))]
    # accelerate brings in offloaded weights when their module is called, which these never are.
    placed = [m for m in (getattr(layer, name) for name in skipped) if hasattr(m, "_hf_hook")]
    for module in placed:
        module._hf_hook.pre_forward(module)
    try:
        out = _mix(layer, plan, hidden_states, cache, skipped, kwargs)
    finally:
        for module in placed:
            module._hf_hook.post_forward(module, ())
    return getattr(layer, family.out)(out.reshape(*hidden_states.shape[:2], -1))


def _mix(
    layer: Any, plan: Plan, x: Tensor, cache: Any, skipped: list[str], kwargs: dict[str, Any]
) -> Tensor:
    """All but the output projection."""
    (B, T, _), family = x.shape, plan.family
    entry = Entry(cache, layer.layer_idx, B, T)
    cu_seqlens = offsets(kwargs, B, T, entry.may_pack)
    inputs, z, rule = _project(layer, family, x, skipped)
    rule["backend"] = plan.backend
    weight, bias, norm = layer.conv1d.weight[:, 0], layer.conv1d.bias, getattr(layer, family.norm)

    rows, (C, width) = B if cu_seqlens is None else len(cu_seqlens) - 1, weight.shape
    K = layer.head_dim if family.kda else layer.head_k_dim
    conv_state, pool = entry.exchange(inputs.qkv, width, cu_seqlens) or (
        inputs.qkv.new_zeros(rows, C, width - 1),
        inputs.qkv.new_zeros(rows, *z.shape[1:], K, dtype=torch.float32),
    )
    norms, decodes = family.norm in skipped, entry.continues and T == 1
    sources = [*inputs, weight, conv_state, pool, *([] if bias is None else [bias])]
    if norms:
        sources += [z, norm.weight]
        options = {"eps": norm.variance_epsilon, "activation": getattr(norm, "activation", "silu")}

    conv_state, pool = conv_state.detach(), pool.detach()  # The kernels write to these.
    slots, (qkv, a, b, *gates) = torch.arange(rows, dtype=torch.int32, device=x.device), inputs
    with torch.no_grad():
        if decodes and norms:
            tensors = qkv, z, a, b, weight, *gates, norm.weight, conv_state, pool, slots, bias
            out, pools = fused_decode(*tensors, **options | rule)[0], [pool]
        else:
            starts = _equal_rows(slots, T) if cu_seqlens is None else cu_seqlens
            history = torch.ones_like(slots, dtype=torch.bool)
            conv = qkv.T, weight, bias, conv_state, starts, None, slots, history
            inputs = inputs._replace(qkv=causal_conv1d_fn(*conv, backend=plan.backend).T)
            if steps := entry.steps or int(decodes):
                out, pools = _in_steps(inputs, pool, slots, steps, rule)
            else:
                out, pools = prefill(*inputs, pool, slots, starts, **rule)[0], [pool]
            if norms:
                options |= {"is_rms_norm": True, "backend": plan.backend}
                out = rms_norm_gated(x=out, weight=norm.weight, bias=None, z=z, **options)
    out = out.detach()  # Autograd refuses to mark a view that was made under `no_grad`.
    gradients.mark([out, *pools], gradients.tracked(sources))
    if cache is not None:
        entry.store(pools, cu_seqlens)
    if norms:
        return out
    shape = (B, T, *z.shape[1:]) if family.kda else (-1, z.shape[-1])  # As its hooks expect.
    return norm(out.reshape(shape), z.reshape(shape))


def _equal_rows(slots: Tensor, length: int) -> Tensor:
    return torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device) * length


def _in_steps(
    inputs: Inputs, pool: Tensor, slots: Tensor, steps: int, rule: dict[str, Any]
) -> tuple[Tensor, list[Tensor]]:
    """Prefills each row up to its last `steps` tokens, and decodes those. Keeps every state."""
    tokens, gates = [x.unflatten(0, (len(slots), -1)) for x in inputs[:3]], inputs[3:]
    length, outputs, states = tokens[0].shape[1], [], []
    if first := length - steps:
        qkv, a, b = (x[:, :first].flatten(0, 1) for x in tokens)
        out, _ = prefill(qkv, a, b, *gates, pool, slots, _equal_rows(slots, first), **rule)
        outputs, states = [out.unflatten(0, (len(slots), first))], [pool]
    # With the steps first, each one's rows are dense whatever the length.
    for qkv, a, b in zip(*(x[:, first:].transpose(0, 1).contiguous() for x in tokens), strict=True):
        out, pool = decode(qkv, a, b, *gates, pool.clone() if states else pool, slots, **rule)
        outputs.append(out)
        states.append(pool)
    return torch.cat(outputs, dim=1).flatten(0, 1), states


def _project(
    layer: Any, family: Family, x: Tensor, skipped: list[str]
) -> tuple[Inputs, Tensor, dict[str, Any]]:
    """Also returns z [tokens, HV, V], and the options of the recurrence."""

    def through(owner: Any, stages: tuple[str, ...]) -> Tensor:
        return functools.reduce(lambda y, name: getattr(owner, name)(y), stages, x)

    holder = getattr(layer, family.gates, layer)
    is_raw = not family.gates or family.gates in skipped
    parts, b = [getattr(layer, name)(x) for name in family.qkv], getattr(layer, family.b)(x)
    if family.interleaved:
        *parts, z, b, a = layer.fix_query_key_value_ordering(*parts, b)
    else:
        z, a = through(layer, family.z), through(holder, family.a) if is_raw else _raw(holder(x))
    qkv = torch.cat([part.flatten(2) for part in parts], dim=-1) if len(parts) > 1 else parts[0]
    b = b.flatten(0, 1)
    a = a.reshape(*b.shape, -1) if family.kda else a.flatten(0, 1)
    rule: dict[str, Any] = {"beta_scale": 2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0}
    if is_raw:
        gates = holder.A_log.flatten(), holder.dt_bias.view(a.shape[1:])
        rule["lower_bound"] = _lower_bound(holder)
    else:
        gates = a.new_zeros(b.shape[1]), a.new_zeros(a.shape[1:])
    return Inputs(qkv.flatten(0, 1), a, b, *gates), z.reshape(*b.shape, -1), rule


def _lower_bound(holder: Any) -> float | None:
    """Ling's forget gate has a flag and a bound, and GLM's a bound that may be None."""
    if getattr(holder, "safe_gate", False):
        return holder.lower_bound
    return getattr(holder, "safe_gate_lower_bound", None)


def _raw(log_decay: Tensor) -> Tensor:
    """The `a` with -softplus(a) = `log_decay`. Past 100 either way, the decay is 1 or 0."""
    rate = -log_decay.float()
    return (rate + torch.log(-torch.expm1(-rate))).clamp(-100, 100)
