"""Lets kernels run under `jax.shard_map` with its default checks.

Those checks track the mesh axes over which each array varies, and Pallas and jax-triton kernels
take no part in that. So an operation's inputs lose their axes on the way in, and each result gets
all of them on the way out, which is always safe. No data moves.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _retyped(x: Any, *, old: frozenset[Any], new: frozenset[Any]) -> Any:
    sharding = x.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # jax-triton drops it.
    return x.update(sharding=sharding, manual_axis_type=x.manual_axis_type.update(varying=new))


_retype = Primitive("jaxgdn_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda context, x, **_: [x])
batching.defvectorized(_retype)
ad.deflinear2(_retype, lambda cotangent, _, old, new: [_retype.bind(cotangent, old=new, new=old)])


def per_shard(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, from one pytree to another."""
    none: frozenset[Any] = frozenset()
    axes = none.union(*map(_varying, jax.tree.leaves(x)))
    if not axes:
        return function(x)

    def enter(y: jax.Array) -> jax.Array:
        # The cast sums the gradient of an input that the shards have in common.
        y = lax.pcast(y, tuple(axes - _varying(y)), to="varying")
        return _retype.bind(y, old=axes, new=none)

    results = function(jax.tree.map(enter, x))
    return jax.tree.map(lambda y: _retype.bind(y, old=none, new=axes), results)


def _varying(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying
