"""The entry point in `sglang.srt.plugins`.

SGLang calls each hook with the function that it replaces, and then with the call's arguments.
The hooks import jaxgdn only once a scheduler turns out to have GDN or KDA layers.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from jaxgdn_plugins import SGLANG, is_on, nothing_hooked

Hook = Callable[..., Any]

_ATTENTION, _POOLS = "sglang.srt.layers.attention", "sglang.srt.mem_cache"
_OPS = "sglang.kernels.ops"
_BACKENDS = (
    f"{_ATTENTION}.linear.gdn_backend.GDNAttnBackend",
    f"{_ATTENTION}.linear.kda_backend.KDAAttnBackend",
)
_CONFIGURATOR = f"{_POOLS}.kv_cache_configurator.KVCacheConfigurator"
_BUDGET = f"{_CONFIGURATOR}._handle_max_mamba_cache"
#: The pool's methods, each with the names of the slots that it reads and that it writes.
_ACCESSES = {
    "copy_from": ("src_indices", "dst_indices"),
    "clear_slots": (None, "indices"),
    "get_cpu_copy": ("indices", None),
    "load_cpu_copy": (None, "indices"),
}
#: Filled with ours, by name, when a backend is taken over.
stand_ins: dict[str, Hook] = {}


def register() -> None:
    if not is_on():
        return
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        # SGLang would skip a hook whose target is missing, and they need one another.
        hooks = _layer_hooks() | (_other_hooks() if SGLANG.is_tested() else {})
        if missing := [target for target in hooks if not exists(target)]:
            return nothing_hooked(SGLANG, f"it has no {missing[0]}")
        if exists(_BUDGET):
            hooks[_BUDGET] = functools.partial(_configure, "budget")
        for target, hook in hooks.items():
            HookRegistry.register(target, hook, HookType.AROUND)
    except Exception as error:
        nothing_hooked(SGLANG, f"of {error!r}")


def exists(target: str) -> bool:
    """Raises for a module that fails to import, which `pkgutil.resolve_name` takes for absent."""
    name, *parts = target.split(".")
    found: Any = importlib.import_module(name)
    for part in parts:
        name = f"{name}.{part}"
        try:
            found = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            found = getattr(found, part, None)
    return found is not None


def _layer_hooks() -> dict[str, Hook]:
    hooks: dict[str, Hook] = {f"{_ATTENTION}.attention_registry.attn_backend_wrapper": _report}
    for backend in _BACKENDS:
        hooks[f"{backend}.__init__"] = _attach
        for method in ("forward_decode", "forward_extend"):
            hooks[f"{backend}.{method}"] = functools.partial(_forward, method)
    return hooks


def _other_hooks() -> dict[str, Hook]:
    """SGLang's pool, and its functions. No comparison at start-up covers these."""
    moved = exists(f"{_OPS}.attention.linear.fused_gdn_gating")
    linear = f"{_OPS}.attention.{'linear' if moved else 'fla'}"
    recurrent, pool = f"{linear}.fused_sigmoid_gating_recurrent", f"{_POOLS}.memory_pool.MambaPool"
    functions = {
        f"{_OPS}.mamba.causal_conv1d_triton.causal_conv1d_fn": "conv_prefill",
        f"{_OPS}.mamba.causal_conv1d_triton.causal_conv1d_update": "conv_update",
        f"{linear}.fused_gdn_gating.fused_gdn_gating": "gating",
        f"{_OPS}.attention.fla.chunk.chunk_gated_delta_rule": "prefill",
        f"{recurrent}.fused_sigmoid_gating_delta_rule_update": "verify",
        f"{_OPS}.attention.fla.layernorm_gated.rms_norm_gated": "norm",
        f"{_OPS}.attention.fla.fused_norm_gate.rms_norm_gated": "fused_norm",
        f"{_OPS}.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify": "commit",
        f"{pool}.__init__": "allocate",
    }
    hooks: dict[str, Hook] = {at: functools.partial(_function, x) for at, x in functions.items()}
    hooks[f"{_CONFIGURATOR}._build_hybrid_req_pool"] = functools.partial(_configure, "build")
    hooks["sglang.srt.layers.radix_linear_attention.RadixLinearAttention.__init__"] = _build_layer
    for method, (read, written) in _ACCESSES.items():
        hooks[f"{pool}.{method}"] = functools.partial(_access, read, written)
    return hooks


def linear_layers(model: Any) -> list[Any]:
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

    modules = model.modules() if hasattr(model, "modules") else ()
    return [x for x in modules if isinstance(x, RadixLinearAttention)]


def _ours(name: str) -> Any:
    """One of the plug-in's modules, or None if jaxgdn cannot be imported."""
    try:
        return importlib.import_module(f"jaxgdn.torch._engines.sglang.{name}")
    except Exception as error:
        nothing_hooked(SGLANG, f"of {error!r}")
        return None


def _build_layer(original: Hook, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if module := _ours("warm_up"):
        module.compile_ahead()


def _attach(original: Hook, backend: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
    original(backend, model_runner, *args, **kwargs)
    layers = linear_layers(getattr(model_runner, "model", None))
    module = layers and _ours("backend")
    backend.jaxgdn = None  # Until ours is ready, a call reaches SGLang's own kernels.
    try:
        backend.jaxgdn = module.Backend(backend, model_runner, layers) if module else None
    except Exception as error:
        if SGLANG.is_tested():  # Its pool may already depend on us.
            raise
        nothing_hooked(SGLANG, f"this release is not tested, and of {error!r}")


def _forward(method: str, original: Hook, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
    if backend.jaxgdn is None:
        return original(backend, *args, **kwargs)
    return getattr(backend.jaxgdn, method)(original, *args, **kwargs)


def _function(name: str, original: Hook, /, *args: Any, **kwargs: Any) -> Any:
    if name in stand_ins:
        return stand_ins[name](original, *args, **kwargs)
    return original(*args, **kwargs)


def _configure(name: str, original: Hook, configurator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if module := linear_layers(getattr(configurator, "model", None)) and _ours("pool"):
        return getattr(module, name)(original, configurator, *args, **kwargs)
    return original(configurator, *args, **kwargs)


def _access(read: Any, written: Any, original: Hook, pool: Any, *args: Any, **kwargs: Any) -> Any:
    if records := getattr(pool, "jaxgdn_records", None):
        given = inspect.signature(original).bind(pool, *args, **kwargs).arguments
        records.before_access(given.get(read), given.get(written))
    return original(pool, *args, **kwargs)


def _report(original: Hook, runner: Any, *args: Any, **kwargs: Any) -> Any:
    backend = original(runner, *args, **kwargs)
    linear = getattr(backend, "linear_attn_backend", None)
    if getattr(linear, "jaxgdn", None) or runner.is_draft_worker:
        return backend
    if hasattr(getattr(runner.req_to_token_pool, "mamba_pool", None), "jaxgdn_records"):
        raise RuntimeError(
            "jaxgdn took over SGLang's pool, but this model has a backend that jaxgdn does "
            "not know. Start the server without JAXGDN_PLUGIN."
        )
    if not linear_layers(getattr(runner, "model", None)) or not hasattr(linear, "jaxgdn"):
        nothing_hooked(SGLANG, "this model has no layer that runs on its GDN or KDA backend")
    return backend
