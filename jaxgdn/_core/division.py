"""Divides a pure call by rows and by heads, so that each device of a mesh has a whole problem.

The declared axes say how. An array that lacks the rows or the heads is one that they share, and a
result that lacks them is a sum over them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import P, lax
from jax.experimental.custom_partitioning import custom_partitioning

from jaxgdn._core.signature import Field

#: The declared axes that are divided together.
ROWS, HEADS = ("rows", "tokens", "chunks"), ("H", "HV", "C", "groups", "kinds")
#: From arrays to results. Both are lists, with None for what is absent.
Function = Callable[[list[Any]], list[Any]]
#: The mesh axes over which the rows are divided, and those for the heads.
Over = Sequence[tuple[Any, ...]]


class Place(NamedTuple):
    """The axes in which an array has the rows and the heads."""

    rows: int | None
    heads: int | None

    @classmethod
    def of(cls, field: Field, shape: Sequence[int]) -> "Place":
        axes = dict(enumerate(field.operand.axes.split()))
        # A single key head, or a single weight, serves all value heads.
        heads = (i for i, name in axes.items() if name in HEADS and shape[i] != 1)
        return cls(0 if axes[0] in ROWS else None, next(heads, None))

    def spec(self, over: Over) -> P:
        axes = {axis: names or None for axis, names in zip(self, over, strict=True)}
        return P(*map(axes.get, range(1 + max(self.rows or 0, self.heads or 0))))


class Division(NamedTuple):
    """How a call can be divided."""

    #: For each array and each result, or None for one that is absent.
    operands: list[Any]
    results: list[Any]
    #: The most parts that the rows can be cut into, and the heads.
    parts: list[int]
    #: Whether `cu_seqlens` places the rows, which then stay together.
    is_ragged: bool

    @classmethod
    def of(
        cls, operands: dict[Field, Any], results: Sequence[tuple[Field, Any]], row_length: int
    ) -> "Division":
        given = [*operands.items(), *results]
        places = [None if x is None else Place.of(field, x.shape) for field, x in given]
        present = [(*pair, place) for pair, place in zip(given, places, strict=True) if place]
        rows = [
            x.shape[0] // (max(row_length, 1) if field.first_axis == "tokens" else 1)
            for field, x, place in present
            if place.rows is not None
        ]
        heads = [x.shape[place.heads] for _, x, place in present if place.heads is not None]
        is_ragged = any(field.role == "offsets" for field, *_ in present)
        parts = [1 if is_ragged else math.gcd(*rows) or 1, math.gcd(*heads) or 1]
        return cls(places[: len(operands)], places[len(operands) :], parts, is_ragged)

    def over(self, mesh: Any, shardings: Sequence[Any]) -> Over:
        """That of the first operand or result whose sharding suits the rows, and the heads."""
        chosen: list[tuple[Any, ...]] = []
        pairs = [x for x in zip(self.operands + self.results, shardings, strict=False) if x[0]]
        for kind, parts in enumerate(self.parts):
            found = (mesh_axes(sharding.spec, place[kind]) for place, sharding in pairs)
            free = (x for x in found if x and not any(name in y for y in chosen for name in x))
            fitting = (x for x in free if parts % math.prod(mesh.shape[y] for y in x) == 0)
            chosen.append(next(fitting, ()))
        return chosen


def on_explicit_axes(mesh: Any, division: Division, function: Function, arrays: list[Any]) -> Any:
    """For results that have both the rows and the heads."""
    over = division.over(mesh, [x if x is None else jax.typeof(x).sharding for x in arrays])
    inputs, outputs = ([x and x.spec(over) for x in places] for places in division[:2])
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.auto_axes:  # The partitioner can divide a call only outside any `shard_map`.
            divided = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=outputs
            )
        else:
            divided = jax.shard_map(function, in_specs=(inputs,), out_specs=outputs)
        return divided(jax.tree.map(_resharded, arrays, inputs))


def on_auto_axes(division: Division, function: Function, arrays: list[Any], types: Any) -> Any:
    """Tells XLA's partitioner how to divide `function`, whose results have these `types`."""

    def partition(mesh: Any, *described: Any) -> Any:
        [operands], results = described
        over = division.over(mesh, [x and x.sharding for x in (*operands, *results)])

        def shard(arrays: list[Any]) -> list[Any]:
            # XLA calls this in whatever context the program is compiled.
            manual = dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Manual)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update_axis_types(manual)):
                pairs = zip(function(arrays), division.results, strict=True)
                return [place and lax.psum(x, _lacking(place, over)) for x, place in pairs]

        inputs, outputs = (
            [x and jax.NamedSharding(mesh, x.spec(over)) for x in places] for places in division[:2]
        )
        return mesh, shard, outputs, (inputs,)

    divided = custom_partitioning(jax.jit(lambda arrays: function(arrays)))
    rule, factors = _sharding_rule(division, arrays, types)
    divided.def_partition(partition, sharding_rule=rule, **factors)
    return divided(arrays)


def _sharding_rule(division: Division, *sides: list[Any]) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation: an axis is its parts times a rest, and only the parts are divided."""
    rests: list[str] = []
    compound: dict[str, Any] = {}
    whole: set[str] = set()

    def axis(place: Place, i: int, size: int) -> str:
        kinds = zip(place, place._fields, division.parts, strict=True)
        factor, parts = next(((name, n) for j, name, n in kinds if j == i), ("", 1))
        if size == parts > 1:
            whole.add(factor)
            return factor
        rests.append(rest := f"rest{len(rests)}")
        if parts == 1:
            return rest
        compound.update({factor: parts, rest: size // parts})
        return f"({factor} {rest})"

    def side(places: list[Any], arrays: list[Any]) -> str:
        pairs = ((place, x.shape) for place, x in zip(places, arrays, strict=True) if place)
        return ", ".join(" ".join(axis(p, *x) for x in enumerate(shape)) for p, shape in pairs)

    rule = " -> ".join(map(side, division[:2], sides))
    sizes = {name: size for name, size in compound.items() if name not in whole}
    return rule, sizes | {"need_replication_factors": tuple(rests)}


def _resharded(x: Any, spec: P) -> Any:
    """An array from outside the mesh stays there if it can, or `vmap` could not transpose this."""
    return jax.reshard(x, spec) if any(spec) or any(jax.typeof(x).sharding.spec) else x


def _lacking(place: Place, over: Over) -> tuple[Any, ...]:
    return tuple(x for axis, names in zip(place, over, strict=True) if axis is None for x in names)


def mesh_axes(spec: P, axis: int | None) -> tuple[Any, ...]:
    names = dict(enumerate(spec)).get(-1 if axis is None else axis) or ()
    return names if isinstance(names, tuple) else (names,)
