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
from jaxgdn._core.backends import BackendName
from jaxgdn._models.families import Family
from jaxgdn._ops.layer import api as composites
from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn.torch._compat.transformers_cache import Entry
from jaxgdn.torch._compat.transformers_packing import offsets
from jaxgdn.torch._ops.functions import TORCH
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Rule, Tokens

#: A module with one of accelerate's hooks keeps its own `forward` under this name.
HOOKED_FORWARD = "_old_forward"


class Plan(NamedTuple):
    family: Family
    #: The `forward` functions of submodules that compute what the kernels do.
    plain_forwards: tuple[Any, ...]
    backend: BackendName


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
    weight, bias, norm = layer.conv1d.weight[:, 0], layer.conv1d.bias, getattr(layer, family.norm)

    rows, (C, width) = B if cu_seqlens is None else len(cu_seqlens) - 1, weight.shape
    K = layer.head_dim if family.kda else layer.head_k_dim
    conv_state, pool = entry.exchange(inputs.qkv, width, cu_seqlens) or (
        inputs.qkv.new_zeros(rows, C, width - 1),
        inputs.qkv.new_zeros(rows, *z.shape[1:], K, dtype=torch.float32),
    )
    norms, steps = family.norm in skipped, entry.steps or int(entry.continues and T == 1)
    sources = [*inputs, weight, conv_state, pool, *([] if bias is None else [bias])]
    options: dict[str, Any] = {"rule": rule, "norm": None, "backend": plan.backend}
    around = ConvAndNorm(None, weight, bias, None, conv_state.detach())  # The kernels write to it.
    if norms:
        sources += [z, norm.weight]
        options["norm"] = GatedNorm(norm.variance_epsilon, getattr(norm, "activation", "silu"))
        around = around._replace(z=z, norm_weight=norm.weight)

    slots, pools = torch.arange(rows, dtype=torch.int32, device=x.device), [pool.detach()]
    with torch.no_grad():
        if steps == T == 1:
            out = composites.step(TORCH, inputs, around, pools[0], Steps(slots), **options)[0]
        elif steps:
            out, pools = _in_steps(inputs, around, pools[0], slots, steps, options)
        else:
            starts = _equal_rows(slots, T) if cu_seqlens is None else cu_seqlens
            prompts = Prompts(slots, starts, None, None)
            out = composites.prefill(TORCH, inputs, around, pools[0], prompts, **options)[0]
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
    tokens: Tokens, around: ConvAndNorm, pool: Tensor, slots: Tensor, steps: int, options: Any
) -> tuple[Tensor, list[Tensor]]:
    """Prefills each row up to its last `steps` tokens, and decodes those. Keeps every state."""
    rows, length = len(slots), len(tokens.qkv) // len(slots)

    def between(start: int, end: int) -> tuple[Tokens, ConvAndNorm]:
        def cut(x: Any) -> Any:
            """A copy, so that one kernel serves every place in every length."""
            if x is None:
                return None
            own = x.unflatten(0, (rows, length))[:, start:end]
            return own.clone(memory_format=torch.contiguous_format).flatten(0, 1)

        return tokens.with_rows(cut), around._replace(z=cut(around.z))

    outputs, states = [], []
    if first := length - steps:
        prompts = Prompts(slots, _equal_rows(slots, first), None, None)
        out, *_ = composites.prefill(TORCH, *between(0, first), pool, prompts, **options)
        outputs, states = [out.unflatten(0, (rows, first))], [pool]
    for t in range(first, length):
        pool = pool.clone() if states else pool
        outputs.append(composites.step(TORCH, *between(t, t + 1), pool, Steps(slots), **options)[0])
        states.append(pool)
    return torch.cat(outputs, dim=1).flatten(0, 1), states


def _project(
    layer: Any, family: Family, x: Tensor, skipped: list[str]
) -> tuple[Tokens, Tensor, Rule]:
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
    rule = Rule(beta_scale=2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0)
    if is_raw:
        gates = holder.A_log.flatten(), holder.dt_bias.view(a.shape[1:])
        rule = rule._replace(lower_bound=_lower_bound(holder))
    else:
        gates = a.new_zeros(b.shape[1]), a.new_zeros(a.shape[1:])
    return Tokens(qkv.flatten(0, 1), a, b, *gates), z.reshape(*b.shape, -1), rule


def _lower_bound(holder: Any) -> float | None:
    """Ling's forget gate has a flag and a bound, and GLM's a bound that may be None."""
    if getattr(holder, "safe_gate", False):
        return holder.lower_bound
    return getattr(holder, "safe_gate_lower_bound", None)


def _raw(log_decay: Tensor) -> Tensor:
    """The `a` with -softplus(a) = `log_decay`. Past 100 either way, the decay is 1 or 0."""
    rate = -log_decay.float()
    return (rate + torch.log(-torch.expm1(-rate))).clamp(-100, 100)
