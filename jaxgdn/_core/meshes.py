"""Runs an operation on a mesh with explicit axes, as one whole problem on each device.

If the state is sharded by heads, each device takes the heads that it holds, and the state stays
where it is. Under any other sharding each device runs the whole call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P

from jaxgdn._core.signature import Field
from pallas_kernels.spec import state_shape

#: Declared axes that are divided together: by the recurrence, by the conv alone, and by the norm.
HEADS, CHANNELS, GROUPS = ("HV", "H", "C"), ("C",), ("groups",)


def explicit_mesh(arrays: Sequence[Any]) -> Any:
    """The mesh of a call, if it has explicit axes."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays if x is not None]
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    return mesh if mesh is not None and mesh.explicit_axes else None


def on_mesh(
    mesh: Any,
    fields: Sequence[Field],
    result_types: Callable[[Any], Any],
    function: Callable[[Any], Any],
    arrays: list[Any],
) -> tuple[Any, list[Any]]:
    """`function(arrays)`, which returns outputs of `result_types(arrays)` and the new operands."""
    by_role = {field.role: x for field, x in zip(fields, arrays, strict=True)}
    names, over = _division(fields, arrays)
    shards = math.prod(mesh.shape[axis] for axis in over)
    axes = [_axis(field, names) for field in fields]
    divided = [(x, i) for x, i in zip(arrays, axes, strict=True) if x is not None and i is not None]
    sizes, widths = [x.shape[i] for x, i in divided], []
    if "packed" in by_role:
        _, HV, V, K = state_shape(by_role["states"])
        keys = (by_role["packed"].shape[1] - HV * V) // 2
        sizes, widths = [*sizes, keys // K], [keys, keys, HV * V]
    if shards == 1 or any(size % shards for size in sizes):
        axes, widths = [None] * len(fields), []

    def spec(axis: int | None) -> P:
        return P() if axis is None else P(*[None] * axis, over)

    def share(x: Any, axis: int | None) -> Any:
        shape = [size // shards if i == axis else size for i, size in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(shape, x.dtype)

    def enter(x: Any, field: Field, axis: int | None) -> Any:
        if widths and _axis(field, CHANNELS) is not None:
            x = by_shard(jax.reshard(x, P()), axis, widths, shards)
        return jax.reshard(x, spec(axis))

    def leave(x: Any, field: Field, axis: int | None, old: Any) -> Any:
        if widths and _axis(field, CHANNELS) is not None:
            x = by_part(jax.reshard(x, P()), axis, widths, shards)
        return jax.reshard(x, jax.typeof(old).sharding.spec)

    # An output is divided along the axis that is shorter in a shard's own problem.
    pairs = zip(result_types(arrays), result_types(_each(share, arrays, axes)), strict=True)
    outputs = tuple(whole and spec(_shorter(part.shape, whole.shape)) for whole, part in pairs)
    specs = list(map(spec, axes))
    with jax.sharding.use_abstract_mesh(mesh):
        results, new = jax.shard_map(
            function, out_specs=(outputs, specs), axis_names=set(mesh.explicit_axes)
        )(_each(enter, arrays, fields, axes))
        return results, _each(leave, new, fields, axes, arrays)


def replicated(x: Any, axis: int | None = None) -> Any:
    """`x`, gathered if it is sharded over explicit axes, or gathered only along `axis`."""
    sharding = jax.typeof(x).sharding
    spec = [None if axis in (None, i) else over for i, over in enumerate(sharding.spec)]
    if spec == list(sharding.spec):
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.reshard(x, P(*spec))


def _division(
    fields: Sequence[Field], arrays: list[Any]
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The declared axes to divide, and the mesh axes over which the state has them."""
    for names in (HEADS, CHANNELS, GROUPS):
        for field, x in zip(fields, arrays, strict=True):
            is_state = field.updated or field.role == "states" or names is GROUPS
            if is_state and x is not None and (axis := _axis(field, names[:1])) is not None:
                over = jax.typeof(x).sharding.spec[axis] or ()
                return names, over if isinstance(over, tuple) else (over,)
    return (), ()


def _axis(field: Field, names: Sequence[str]) -> int | None:
    return next((i for i, name in enumerate(field.operand.axes.split()) if name in names), None)


def _shorter(part: Sequence[int], whole: Sequence[int]) -> int | None:
    return next((i for i, size in enumerate(part) if size < whole[i]), None)


def _each(function: Callable[..., Any], arrays: Sequence[Any], *more: Sequence[Any]) -> list[Any]:
    rows = zip(arrays, *more, strict=True)
    return [None if x is None else function(x, *rest) for x, *rest in rows]


def by_shard(x: jax.Array, axis: Any, widths: list[int], shards: int) -> jax.Array:
    """Reorders packed channels, so that each shard's q, k and v lie together."""
    parts = [jnp.split(part, shards, axis) for part in jax.lax.split(x, widths, axis)]
    return jnp.concatenate([part[i] for i in range(shards) for part in parts], axis)


def by_part(x: jax.Array, axis: Any, widths: list[int], shards: int) -> jax.Array:
    """The reverse of `by_shard`."""
    pieces = jax.lax.split(x, [width // shards for width in widths] * shards, axis)
    return jnp.concatenate([*pieces[0::3], *pieces[1::3], *pieces[2::3]], axis)
