"""What a call needs once it is traced, when its platform and its transforms are still unknown.

A kernel is staged as one primitive, whose rules say what `vmap`, `jvp` and each platform make of
it. Unlike `lax.platform_dependent`, it leaves no conditional around the kernel, and it traces the
reference only if that is needed. `jax.custom_jvp` cannot hold the refs that kernels update.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from interop import jax_private
from jaxgdn._core import backends

#: From an operation's arrays to its results.
Function = Callable[[Any], Any]
_TRAINING = "To train, call `gated_delta_rule`, or a `Layer` as `layer(x, segment_ids)`"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Call:
    operation: str
    kernel: Any
    #: On flat arrays, as the kernel's jaxpr is. None if the caller named the kernel.
    reference: Callable[..., list[Any]] | None
    lowering: Callable[[], contextlib.AbstractContextManager[None]]

    def __repr__(self) -> str:
        return self.operation


def kernel(
    operation: str, traced: Any, reference: Function | None, arrays: Any, lowering: Any
) -> Any:
    """Runs the function that `make_jaxpr` has `traced` with its shapes, lowered in `lowering()`.

    A `reference` stands in for it off CUDA, and for derivatives.
    """
    (leaves, tree), (jaxpr, results) = jax.tree.flatten(arrays), traced
    flat = reference and (lambda *x: jax.tree.leaves(reference(jax.tree.unflatten(tree, x))))
    outputs = _kernel.bind(*leaves, call=_Call(operation, jaxpr, flat, lowering))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def for_want_of_a_gpu(operation: str, results: Any) -> Any:
    """A reference's `results`, which warn if they are lowered for CUDA after all."""
    return jax.tree.map(functools.partial(_no_gpu.bind, operation=operation), results)


def without_gradient(operation: str, results: Any) -> Any:
    """A reference's `results`, which JAX could not transpose. They say what to do instead."""
    return jax.tree.map(functools.partial(_forward_only.bind, operation=operation), results)


def _types(*_: Any, call: _Call) -> tuple[Any, Any]:
    # The kernel's own refs begin and end inside it.
    return call.kernel.out_avals, jax_private.without_inner_refs(call.kernel.effects)


def _lower(context: Any, *arrays: Any, call: _Call, cuda: bool) -> Any:
    function = call.reference if call.reference and not cuda else jaxpr_as_fun(call.kernel)
    with call.lowering():
        return mlir.lower_fun(function)(context, *arrays)


def in_turn(
    primitive: Primitive, arrays: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """Runs the kernel for each element. Each starts from its own copy of an unbatched state."""
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    results = lax.map(
        lambda own: primitive.bind(*(own.get(*x) for x in enumerate(arrays)), **params), mapped
    )
    return results, [0] * len(results)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    reason = "its kernel has no such derivative"
    if call.reference is None:
        others = f'{_TRAINING}. For jvp and higher derivatives, use backend="xla"'
        raise ValueError(f"`backend` cannot differentiate {call}: {reason}. {others}")
    backends.warn_of_xla(call.operation, f"it is differentiated, and {reason}")
    return jax.jvp(call.reference, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_kernel = Primitive("jaxgdn_kernel")
_kernel.multiple_results = True
_kernel.def_impl(jax.disable_jit(False)(jax.jit(_kernel.bind, static_argnames="call")))
_kernel.def_effectful_abstract_eval(_types)
mlir.register_lowering(_kernel, functools.partial(_lower, cuda=False))
mlir.register_lowering(_kernel, functools.partial(_lower, cuda=True), platform="cuda")
batching.primitive_batchers[_kernel] = functools.partial(in_turn, _kernel)
ad.primitive_jvps[_kernel] = _differentiate


def _warn(context: Any, x: Any, *, operation: str) -> list[Any]:
    fix = 'name backend="mosaic" to get the kernels, or backend="xla" to keep XLA'
    backends.warn_of_xla(operation, f"it was traced with no GPU and is lowered for CUDA: {fix}")
    return [x]


def _refuse(*_: Any, operation: str) -> list[Any]:
    raise ValueError(f"cannot differentiate {operation} in reverse mode. {_TRAINING}")


def _identity(name: str, transpose: Callable[..., list[Any]]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, lambda context, x, **_: [x])
    batching.defvectorized(primitive)
    ad.deflinear2(primitive, transpose)
    return primitive


_forward_only = _identity("jaxgdn_forward_only", _refuse)
_no_gpu = _identity("jaxgdn_no_gpu", lambda cotangent, x, **_: [cotangent])
mlir.register_lowering(_no_gpu, _warn, platform="cuda")
