"""Lets kernels run under `jax.shard_map` with its default checks.

Those checks track the mesh axes over which each array varies, and Pallas and jax-triton kernels
take no part in that. So an operation's inputs lose their axes on the way in, and each result gets
all of them on the way out, which is always safe. No data moves.
"""

from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Axes = frozenset[Any]
_NONE: Axes = frozenset()


def _retyped(x: Any, *, old: Axes, new: Axes) -> Any:
    sharding = x.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # jax-triton drops it.
    return x.update(sharding=sharding, manual_axis_type=x.manual_axis_type.update(varying=new))


_retype = Primitive("jaxgdn_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda context, x, **_: [x])
batching.defvectorized(_retype)
ad.deflinear2(_retype, lambda cotangent, _, old, new: [_retype.bind(cotangent, old=new, new=old)])


def enter(arrays: Any) -> tuple[Any, Axes]:
    """A pytree without its axes, and all that it had."""
    axes = _NONE.union(*map(_varying, jax.tree.leaves(arrays)))

    def one(x: jax.Array) -> jax.Array:
        # The cast sums the gradient of an input that the shards have in common.
        x = lax.pcast(x, tuple(axes - _varying(x)), to="varying")
        return _retype.bind(x, old=axes, new=_NONE)

    return jax.tree.map(one, arrays) if axes else arrays, axes


def leave(results: Any, axes: Axes) -> Any:
    return (
        jax.tree.map(lambda x: _retype.bind(x, old=_NONE, new=axes), results) if axes else results
    )


def _varying(x: jax.Array) -> Axes:
    return jax.typeof(x).manual_axis_type.varying
