"""Runs a `Differentiable` on JAX arrays.

JAX differentiates the reference by itself. Kernels go through two primitives: `_launch` runs one
of the pair's operations, and its derivative binds `_tangent`, whose transpose is the backward one.
Unlike `jax.custom_vjp`, that leaves forward mode to the reference, and traces a kernel only for the
shapes that remain after `vmap` and sharding.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from interop import jax_private
from jaxgdn._core import backends, debug, division, from_jax, meshes, shards, transforms
from jaxgdn._core.backends import XLA, BackendName
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._core.division import Division
from jaxgdn._core.operands import value_of
from jaxgdn._core.operation import Operation, Program


def run(
    pair: Differentiable,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    row_length: int = 1,
    **options: Any,
) -> tuple[Any, ...]:
    """Returns the outputs. No mesh cuts a run of `row_length` tokens."""
    operation, signature = pair.forward, pair.forward.signature
    options["keeps"] = False
    program, arrays, _ = from_jax.prepare(operation, operands, options, backend, deterministic)
    debug.report(operation.faults, signature, arrays, program.options)
    call, arrays = _Call(pair, program, backend, row_length), list(map(value_of, arrays))
    mesh = meshes.explicit_mesh(arrays)
    return tuple(_on_mesh(call, mesh, arrays) if mesh else _on_shard(call, arrays))


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    """One pass of a pair, on arrays of any size. A list of those has None for an absent one."""

    pair: Differentiable
    #: What the caller's own arrays would run, if no gradient were taken.
    plain: Program
    backend: BackendName
    row_length: int
    keeps: bool = False
    #: For the backward pass, the operands whose gradients are its results.
    wanted: tuple[bool, ...] = ()

    def __repr__(self) -> str:
        return self.operation.name + " that keeps" * self.keeps

    @property
    def operation(self) -> Operation:
        return self.pair.backward if self.wanted else self.pair.forward

    @property
    def interprets(self) -> bool:
        return self.plain.backend.family.interprets

    @property
    def operand_count(self) -> int:
        return len(self.pair.forward.signature.operands)

    def program(self, arrays: list[Any]) -> Program:
        fields, backend = self.pair.forward.signature.fields, self.backend
        options = dict(zip(fields[self.operand_count :], self.plain.options, strict=True))
        named = {field.name: x for field, x in options.items()} | {"keeps": self.keeps}
        if self.wanted:
            forward = dataclasses.replace(self, keeps=True, wanted=())
            # The reference has kept nothing that a kernel could use.
            is_xla = forward.program(arrays[: self.operand_count]).backend.family is XLA
            backend = "xla" if is_xla else self.pair.forward.family(backend)
        settings = tuple(named[x.name] for x in self.operation.signature.fields[len(arrays) :])
        device, deterministic = self.plain.device, self.plain.deterministic
        return from_jax.program_of(self.operation, backend, device, deterministic, arrays, settings)

    def __call__(self, arrays: list[Any]) -> list[Any]:
        auto = self.backend == "auto"
        with jax_private.own_source_lines():
            results, _ = from_jax.stage(self.program(arrays), True, auto, arrays, is_divided=True)
        if not self.wanted:
            return list(results if self.keeps else results[: self.pair.output_count])
        found = self.pair.gradients(jnp, arrays[: self.operand_count], results)
        pairs = zip(found, self.types(arrays), strict=True)
        return [like and x.astype(like.dtype) for x, like in pairs]

    def types(self, arrays: list[Any]) -> list[Any]:
        """Those of the results."""
        if self.wanted:
            pairs = zip(arrays, self.wanted, strict=False)
            return [jax.core.ShapedArray(x.shape, x.dtype) if y else None for x, y in pairs]
        results = self.program(arrays).result_types(arrays)
        results = results if self.keeps else results[: self.pair.output_count]
        return [x and jax.core.ShapedArray(x.shape, jnp.dtype(x.dtype_name)) for x in results]

    def division(self, arrays: list[Any]) -> Division:
        fields, results = self.pair.backward.signature.operands, self.types(arrays)
        # The backward operation declares the forward one's results, as what it takes.
        outputs, kept = fields[-self.pair.output_count :], fields[self.operand_count :]
        declared = zip(fields if self.wanted else outputs + kept, results, strict=False)
        return Division.of(dict(zip(fields, arrays, strict=False)), [*declared], self.row_length)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _on_mesh(call: _Call, mesh: Any, arrays: list[Any]) -> list[Any]:
    shard = functools.partial(_on_shard, call)
    return division.on_explicit_axes(mesh, call.division(arrays), shard, arrays)


def _on_shard(call: _Call, arrays: list[Any]) -> list[Any]:
    if call.plain.backend.family is XLA:
        return checkpoint_name(call(arrays), call.pair.name)
    arrays, axes = shards.enter(arrays)
    return shards.leave(_bind(call, arrays), axes)


def _bind(call: _Call, arrays: list[Any]) -> list[Any]:
    leaves, tree = jax.tree.flatten(arrays)
    results = _launch.bind(*leaves, call=call, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(call.types(arrays)), results)


def _flat(*leaves: Any, call: _Call, tree: Any) -> list[Any]:
    return jax.tree.leaves(call(tree.unflatten(leaves)))


def _eager(*leaves: Any, call: _Call, tree: Any) -> list[Any]:
    with jax.disable_jit(False):
        results = _jitted(*leaves, call=call, tree=tree)
    if call.interprets:
        jax.effects_barrier()  # As in `from_jax.run`.
    return results


def _types(*leaves: Any, call: _Call, tree: Any) -> tuple[Any, Any]:
    effects: Any = set()
    if call.interprets:  # It runs in callbacks.
        effects = jax.make_jaxpr(functools.partial(_flat, call=call, tree=tree))(*leaves).effects
    return jax.tree.leaves(call.types(tree.unflatten(leaves))), effects


def _lower(context: Any, *values: Any, call: _Call, tree: Any) -> Any:
    def divided(*leaves: Any) -> list[Any]:
        arrays = tree.unflatten(leaves)
        results = division.on_auto_axes(call.division(arrays), call, arrays, call.types(arrays))
        return jax.tree.leaves(results)

    axes, whole = (
        context.module_context.axis_context,
        functools.partial(_flat, call=call, tree=tree),
    )
    if isinstance(axes, mlir.SPMDAxisContext):
        if any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes):
            remedy = "name all of the mesh's axes in that `shard_map`, or make the others explicit"
            gathers = f"{call.pair.name} gathers its operands over auto axes in a `shard_map`"
            backends.warn_once(f"{gathers}: {remedy}", UserWarning)
        return mlir.lower_fun(whole)(context, *values)
    is_divided = axes.num_devices > 1 and axes.abstract_mesh and not call.interprets
    return mlir.lower_fun(divided if is_divided else whole)(context, *values)


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    """A mapped axis that is sharded explicitly is divided first."""
    x, axis = next(pair for pair in zip(leaves, axes, strict=True) if pair[1] is not None)
    if not (over := division.mesh_axes(jax.typeof(x).sharding.spec, axis)):
        results = _as_rows(leaves, axes, x.shape[axis], **params)
        return results, [0] * len(results)

    def shard(leaves: Sequence[Any]) -> list[Any]:
        leaves, varying = shards.enter(leaves)
        return shards.leave(_batch(leaves, axes, **params)[0], varying)

    results = jax.shard_map(shard, out_specs=jax.P(over), axis_names=set(over))(leaves)
    return results, [0] * len(results)


def _as_rows(leaves: Any, axes: Any, size: int, *, call: _Call, tree: Any) -> list[Any]:
    """The rows of all elements make one call, unless they need weights or sums of their own."""
    stacked = [batching.bdim_at_front(x, axis, size) for x, axis in zip(leaves, axes, strict=True)]
    one = tree.unflatten([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacked])
    plan, types = call.division(one), jax.tree.leaves(call.types(one))
    shared = [place.rows is None for place in plan.operands if place]
    own_weights = any(x and axis is not None for x, axis in zip(shared, axes, strict=True))
    if plan.is_ragged or own_weights or any(x and x.rows is None for x in plan.results):
        return transforms.in_turn(_launch, leaves, axes, call=call, tree=tree)[0]
    given = zip(shared, leaves, stacked, strict=True)
    merged = [x if is_shared else jax.lax.collapse(y, 0, 2) for is_shared, x, y in given]
    results = zip(_launch.bind(*merged, call=call, tree=tree), types, strict=True)
    return [x.reshape(size, *like.shape) for x, like in results]


def _differentiate(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call, tree: Any
) -> Any:
    if call.wanted:
        return _by_reference(functools.partial(_flat, call=call, tree=tree), primals, tangents)
    count, arrays = call.pair.output_count, tree.unflatten(primals)
    results = _bind(dataclasses.replace(call, keeps=True), arrays)
    results = checkpoint_name(results, call.pair.name)
    moving = tree.unflatten([None if type(x) is ad.Zero else x for x in tangents])
    leaves, parts = jax.tree.flatten((arrays, results[count:], moving))
    slopes = _tangent.bind(*leaves, call=dataclasses.replace(call, keeps=False), tree=parts)
    kept = jax.tree.leaves(results[count:]) if call.keeps else []
    return results[:count] + kept, slopes + [ad.Zero(jax.typeof(x)) for x in kept]


def _keep_only_if_used(used: list[bool], *more: Any) -> Any:
    """The first forward pass of a `jax.checkpoint` has no use for what is kept."""
    equation = more[-1]  # JAX 0.12 passes another list before it.
    call = equation.params["call"]
    count = call.pair.output_count
    if call.keeps and not any(used[count:]):
        params = equation.params | {"call": dataclasses.replace(call, keeps=False)}
        equation = equation.replace(params=params, outvars=equation.outvars[:count])
    stays = any(used) or bool(equation.effects)
    return [stays] * len(equation.invars), equation if stays else None


_launch = Primitive("jaxgdn_launch")
_launch.multiple_results = True
_jitted = jax.jit(_launch.bind, static_argnames=("call", "tree"))
_launch.def_impl(_eager)
_launch.def_effectful_abstract_eval(_types)
mlir.register_lowering(_launch, _lower)
jax_private.lower_with_devices(_launch)
batching.primitive_batchers[_launch] = _batch
ad.primitive_jvps[_launch] = _differentiate
partial_eval.dce_rules[_launch] = _keep_only_if_used


def _by_reference(function: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """A staged kernel leaves its derivative to the reference, or raises if it was named."""
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _slopes(*leaves: Any, call: _Call, tree: Any) -> list[Any]:
    """The outputs' tangents, from the operands, what was kept, and some operands' tangents."""
    arrays, _, moving = tree.unflatten(leaves)

    def outputs(moved: list[Any]) -> list[Any]:
        return call([x if y is None else y for x, y in zip(arrays, moved, strict=True)])

    start = [None if y is None else x for x, y in zip(arrays, moving, strict=True)]
    return jax.jvp(outputs, (start,), (moving,))[1]


def _pull_back(cotangents: Sequence[Any], *leaves: Any, call: _Call, tree: Any) -> list[Any]:
    arrays, kept, moving = tree.unflatten(leaves)
    backward = dataclasses.replace(call, wanted=tuple(x is not None for x in moving))
    found = jax.tree.leaves(
        _bind(backward, [*arrays, *kept, *map(ad.instantiate_zeros, cotangents)])
    )
    return [None] * (len(leaves) - len(found)) + found


def _map_slopes(leaves: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    slopes = jax.vmap(functools.partial(_slopes, **params), tuple(axes))(*leaves)
    return slopes, [0] * len(slopes)


_tangent = Primitive("jaxgdn_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_slopes)
_tangent.def_abstract_eval(lambda *leaves, call, tree: call.types(tree.unflatten(leaves)[0]))
mlir.register_lowering(_tangent, mlir.lower_fun(_slopes))
batching.primitive_batchers[_tangent] = _map_slopes
ad.primitive_jvps[_tangent] = lambda *x, **y: _by_reference(functools.partial(_slopes, **y), *x)
ad.primitive_transposes[_tangent] = _pull_back
