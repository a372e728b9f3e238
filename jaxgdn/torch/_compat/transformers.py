"""Finds the linear-attention layers of a transformers model, and gives them our `forward`."""

import contextlib
import functools
import inspect
import re
import types
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from jaxgdn._core.backends import BackendName
from jaxgdn._models.families import FAMILIES
from jaxgdn.torch._compat.transformers_layer import HOOKED_FORWARD, Plan, forward, is_plain
from jaxgdn.torch._compat.transformers_packing import label_sequences

CLASSES = {family.module: family for family in FAMILIES.values() if family.module}
#: The packages whose decorators transformers itself puts on a `forward`.
DECORATORS = "transformers.", "kernels.", "torch."
#: Finds the module that runs the decoder layers, in the name of a part of one.
IN_A_STACK = re.compile(r"(?:(.*)\.)?layers\.\d+\.")


class Patch(contextlib.AbstractContextManager["Patch"]):
    """The layers that `patch_transformers` changed. Leaving it as a context undoes it."""

    def __init__(self, layers: list[nn.Module], hooks: list[RemovableHandle]) -> None:
        self.layers, self._hooks = layers, hooks

    def undo(self) -> None:
        """Restores the layers. A cache that was filled while patched stays usable."""
        for hook in self._hooks:
            hook.remove()
        for layer in self.layers:
            if HOOKED_FORWARD in vars(layer):
                vars(layer)[HOOKED_FORWARD] = types.MethodType(type(layer).forward, layer)
            else:
                vars(layer).pop("forward", None)
        self.layers, self._hooks = [], []

    def __exit__(self, *_: Any) -> None:
        self.undo()


def patch_transformers(model: nn.Module, *, backend: BackendName = "auto") -> Patch:
    """Makes this model's Gated DeltaNet or KDA layers run and train on jaxgdn's kernels.

    No class, weight or other model changes.

    Raises:
      ValueError: With the cause, if the model cannot be patched. It is then left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch module, got {type(model).__name__}")
    found = {name: (m, cls) for name, m in model.named_modules() if (cls := _known_class(m))}
    if not found:
        raise ValueError(
            f"cannot patch `model`: {type(model).__name__} has no layer of {[*CLASSES]}"
        )
    plans = {name: _plan(layer, cls, backend) for name, (layer, cls) in found.items()}
    for name, (layer, cls) in found.items():
        if cause := _obstacle(layer, cls, plans[name]):
            raise ValueError(f"cannot patch `model`: its layer {name!r} {cause}")
    hooks = []
    for name, (layer, _) in found.items():
        install = functools.partial(_install, layer, plans[name])
        install()
        if name:
            # With `use_kernels`, transformers resets every `forward` when the model changes mode.
            parent = model.get_submodule(name.rpartition(".")[0])
            hooks.append(parent.register_forward_pre_hook(install))
    for path in {x[1] or "" for name in found if (x := IN_A_STACK.match(name))}:
        stack = model.get_submodule(path)
        hooks.append(stack.register_forward_pre_hook(label_sequences, with_kwargs=True))
    return Patch([layer for layer, _ in found.values()], hooks)


def _install(layer: nn.Module, plan: Plan, *_: Any) -> None:
    if _runs_its_class(layer):
        vars(layer)[_forward_name(layer)] = functools.partial(forward, layer, plan)


def _forward_name(layer: nn.Module) -> str:
    return HOOKED_FORWARD if HOOKED_FORWARD in vars(layer) else "forward"


def _runs_its_class(layer: nn.Module) -> bool:
    current = getattr(layer, _forward_name(layer))
    return isinstance(current, types.MethodType) and current.__func__ is type(layer).forward


def _known_class(module: nn.Module) -> type | None:
    """FSDP and parametrizations give a module a subclass of its class."""
    return next((cls for cls in type(module).__mro__ if cls.__name__ in CLASSES), None)


def _is_written_in(home: str, function: Any) -> bool:
    """Whether the function is from the module `home`, and no other library has wrapped it."""
    source = getattr(function, "__globals__", {}).get("__name__", "")
    if hasattr(function, "__wrapped__"):
        return source.startswith(DECORATORS) and _is_written_in(home, function.__wrapped__)
    return source == home


def _plan(layer: nn.Module, cls: type, backend: BackendName) -> Plan:
    family = CLASSES[cls.__name__]
    parts = [getattr(layer, name, None) for name in (family.norm, family.gates)]
    forwards = [getattr(type(part), "forward", None) for part in parts]
    return Plan(family, tuple(f for f in forwards if _is_written_in(cls.__module__, f)), backend)


def _obstacle(layer: Any, cls: type, plan: Plan) -> str | None:
    import transformers

    if not _runs_its_class(layer):
        return "is already patched, by jaxgdn or by another library"
    if not _is_written_in(cls.__module__, type(layer).forward):
        return f"has a `forward` that replaces the one of {cls.__name__}"
    unknown = f"in transformers {transformers.__version__}"
    if cause := _strange_part(layer, plan):
        return f"{cause} {unknown}"
    parameters = list(inspect.signature(type(layer).forward).parameters)[1:4]
    if parameters not in [
        ["hidden_states", c, "attention_mask"] for c in ("cache", "cache_params")
    ]:
        return f"takes {parameters} {unknown}"
    if not hasattr(transformers.Cache, "update_recurrent_state"):
        return f"has a cache without `update_recurrent_state` {unknown}"
    if layer.activation not in ("silu", "swish"):
        return f"uses the activation {layer.activation!r}, and the kernels have only SiLU"
    return None


def _strange_part(layer: Any, plan: Plan) -> str | None:
    """Looks into the modules whose work the kernels do. The others may hold whatever they like."""
    family = plan.family
    z, a = ((), ()) if family.interleaved else (family.z, family.a)
    own = [*family.qkv, *z, family.b, "conv1d", family.norm, family.out]
    gates = ["A_log", "dt_bias", *a]
    expected = (
        {"": [*own, family.gates], family.gates: gates} if family.gates else {"": own + gates}
    )
    for path, parts in (expected | {family.norm: ["weight"]}).items():
        module, prefix = layer.get_submodule(path), f"{path}.".lstrip(".")
        if path and not is_plain(module, plan):
            continue
        if missing := [part for part in parts if not hasattr(module, part)]:
            return f"has no {prefix + missing[0]!r}"
        for name, _ in (*module.named_parameters(), *module.named_buffers()):
            if name.partition(".")[0] not in (*parts, "parametrizations"):
                return f"has the unknown tensor {prefix + name!r}"
    return None
