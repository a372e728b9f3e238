"""Lets kernels run under `jax.shard_map` with its default checks.

Those checks track the mesh axes over which each array varies, and Pallas and jax-triton kernels
take no part in that. So an operation's inputs lose their axes on the way in, and each result gets
all of them on the way out, which is always safe. No data moves.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def _retyped(x: Any, *, axes: frozenset[Any]) -> Any:
    sharding = x.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # jax-triton drops it.
    return x.update(sharding=sharding, manual_axis_type=x.manual_axis_type.update(varying=axes))


_retype = Primitive("jaxgdn_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda context, x, *, axes: [x])


def per_shard(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, from one pytree to another."""
    axes = frozenset().union(*(jax.typeof(y).manual_axis_type.varying for y in jax.tree.leaves(x)))
    if not axes:
        return function(x)
    results = function(jax.tree.map(lambda y: _retype.bind(y, axes=frozenset()), x))
    return jax.tree.map(lambda y: _retype.bind(y, axes=axes), results)
