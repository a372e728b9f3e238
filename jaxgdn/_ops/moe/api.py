"""MoE routing: gating, sorting the routes by expert, and moving tokens there and back."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, contracts, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.moe import reference as xla
from pallas_kernels.moe import gating as gating_kernel
from pallas_kernels.moe import permute as permute_kernel
from pallas_kernels.moe import route as route_kernel
from pallas_kernels.moe import sort
from pallas_kernels.spec import Array, Gating, Operand, Sorting

Logits = Annotated[Array, Operand("tokens experts")]
Bias = Annotated[Array, Operand("experts")]


class Routing(NamedTuple):
    """What `route` returns, as JAX arrays or as tensors."""

    topk_weights: Any
    topk_ids: Any
    expert_offsets: Any
    src2dst: Any


def _prepare(
    topk_ids: Annotated[Array, Operand("routes", ())], *, sorting: Sorting
) -> tuple[Result, Result]:
    needs = f"topk_ids must be int32, got {topk_ids.dtype_name}"
    message = f"{needs}; cast it with {contracts.cast(topk_ids, 'int32')}"
    contracts.require(topk_ids.dtype_name == "int32", message, TypeError)
    return Result(sorting.offsets_shape, "int32"), Result((topk_ids.size,), "int32")


def _gating(logits: Logits, bias: Bias | None, *, gating: Gating) -> tuple[Result, Result]:
    (tokens, experts), (top_k, scoring, *_) = logits.shape, gating
    message = f"Invalid scoring function {scoring!r}: `scoring` must be 'softmax' or 'sigmoid'"
    contracts.require(scoring in ("softmax", "sigmoid"), message)
    contracts.require(top_k <= experts, f"`top_k` = {top_k} exceeds the {experts} experts")
    contracts.require(not bias or scoring == "sigmoid", "`bias` needs scoring='sigmoid'")
    if gating.groups or gating.top_groups:
        _check_groups(gating, experts)
    return Result((tokens, top_k), "float32"), Result((tokens, top_k), "int32")


def _check_groups(gating: Gating, experts: int) -> None:
    groups, kept = gating.groups or 0, gating.top_groups or 0
    contracts.require(groups and kept, "`groups` and `top_groups` must be given together")
    contracts.require(gating.scoring == "sigmoid", "`groups` needs scoring='sigmoid'")
    contracts.require(kept <= groups, f"`top_groups` = {kept} exceeds the {groups} groups")
    message = f"`groups` = {groups} must divide the {experts} experts into runs of at least 2"
    contracts.require(experts % groups == 0 and experts >= 2 * groups, message)
    allowed = kept * experts // groups
    message = f"`top_k` = {gating.top_k} exceeds the {allowed} experts in `top_groups` = {kept}"
    contracts.require(gating.top_k <= allowed, message)


def _route(
    logits: Logits, bias: Bias | None, *, gating: Gating
) -> tuple[Result, Result, Result, Result]:
    weights, ids = _gating(logits, bias, gating=gating)
    return weights, ids, *_prepare(Arg("topk_ids", *ids), sorting=Sorting(logits.shape[1]))


def _permute(
    inputs: Annotated[Array, Operand("tokens hidden", memory="vectors")],
    topk_ids: Annotated[Array, Operand("tokens top_k", ())],
    *,
    sorting: Sorting,
) -> tuple[Result, Result, Result]:
    outputs = Result((topk_ids.size, inputs.shape[1]), inputs.dtype_name)
    return outputs, *_prepare(topk_ids, sorting=sorting)


def _unpermute(
    topk_weights: Annotated[Array, Operand("tokens top_k")],
    inputs: Annotated[Array, Operand("routes hidden", memory="vectors")],
    src2dst: Annotated[Array, Operand("routes", ("int32",))],
    *,
    routed_scaling_factor: float,
) -> tuple[Result]:
    contracts.shape(inputs, (topk_weights.size, None), "[tokens * top_k, hidden]")
    return (Result((topk_weights.shape[0], inputs.shape[1]), inputs.dtype_name),)


def _sort_obstacle(topk_ids: Arg, sorting: Sorting, **_: Any) -> str | None:
    return sort.obstacle(topk_ids.size, sorting.num_experts)


def _route_obstacle(logits: Arg, gating: Gating, **_: Any) -> str | None:
    routes = logits.shape[0] * gating.top_k
    return gating_kernel.obstacle(logits, gating) or sort.obstacle(routes, 1)


PREPARE = Operation(
    "moe_permute_prepare",
    _prepare,
    *backends.mosaic(sort.permute_prepare, obstacle=_sort_obstacle),
    backends.xla(xla.permute_prepare),
)
GATING = Operation(
    "topk_gating",
    _gating,
    *backends.mosaic(gating_kernel.topk_gating, obstacle=gating_kernel.obstacle),
    backends.xla(xla.topk_gating),
)
ROUTE = Operation(
    "route",
    _route,
    *backends.mosaic(route_kernel.route, obstacle=_route_obstacle),
    backends.xla(xla.route),
)
PERMUTE = Operation(
    "moe_permute",
    _permute,
    *backends.mosaic(permute_kernel.permute, obstacle=_sort_obstacle),
    backends.xla(xla.permute),
)
UNPERMUTE = Operation(
    "moe_unpermute",
    _unpermute,
    *backends.mosaic(permute_kernel.unpermute),
    backends.xla(xla.unpermute),
)


def moe_permute_prepare(
    topk_ids: jax.Array,
    num_experts: int,
    *,
    is_ep: bool = False,
    use_int64_offset: bool = False,
    backend: BackendName = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Sorts routes by expert, stably.

    Args:
      topk_ids: int32 of any shape, taken as n flat routes. Ids from `num_experts` up are dropped.
      is_ep: Whether negative ids are dropped too. Otherwise they sort before expert 0.
      use_int64_offset: Needs JAX's x64 mode.

    Returns:
      `expert_offsets` [num_experts + 1], where each expert's rows begin; and `src2dst` [n], each
      route's row, negative if it was dropped.
    """
    ids = jnp.asarray(topk_ids) if isinstance(topk_ids, list | tuple) else topk_ids
    ids, dtype = ids.reshape(Arg.of("topk_ids", ids).size), _offset_dtype(use_int64_offset)
    offsets, src2dst = from_jax.run(
        PREPARE, ids, sorting=Sorting(num_experts, is_ep), backend=backend
    )
    return offsets.astype(dtype), src2dst


def topk_gating(
    front: FrontEnd,
    logits: Array,
    top_k: int,
    bias: Array | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int | None = None,
    top_groups: int | None = None,
    backend: BackendName = "auto",
) -> tuple[Array, Array]:
    """Picks each token's experts from router logits [tokens, experts], best first.

    Ties go to the lowest id, and a NaN score ranks as -1e30.

    Args:
      bias: [experts]. Added to sigmoid scores for the ranking, and not to the weights.
      scoring: "softmax" over all experts, or "sigmoid".
      renormalize: Whether to divide the weights by their sum.
      scale: Multiplies the weights last.
      groups, top_groups: For sigmoid scores. The experts form `groups` equal runs, and a token
        chooses only from the `top_groups` whose best two scores have the highest sum.

    Returns:
      float32 weights and int32 ids, both [tokens, top_k].
    """
    gating = Gating(top_k, scoring, renormalize, scale, groups, top_groups)
    return front.run(GATING, logits, bias, gating=gating, backend=backend)


def route(
    front: FrontEnd,
    logits: Array,
    top_k: int,
    bias: Array | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int | None = None,
    top_groups: int | None = None,
    backend: BackendName = "auto",
) -> Routing:
    """`topk_gating` and then `moe_permute_prepare`, in one launch for up to 64 tokens."""
    gating = Gating(top_k, scoring, renormalize, scale, groups, top_groups)
    return Routing(*front.run(ROUTE, logits, bias, gating=gating, backend=backend))


def moe_permute(
    inputs: jax.Array,
    topk_ids: jax.Array,
    num_experts: int,
    *,
    is_ep: bool = False,
    use_int64_offset: bool = False,
    backend: BackendName = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Copies each token of `inputs` [tokens, hidden] to the rows of its experts.

    An id that is negative, or from `num_experts` up, is padding. That holds with SGLang's `is_ep`
    and without it.

    Returns:
      The rows [tokens * top_k, hidden], zero past the last expert's; `src2dst`; `expert_offsets`.
    """
    sorting, dtype = Sorting(num_experts, is_ep=True), _offset_dtype(use_int64_offset)
    outputs, offsets, src2dst = from_jax.run(
        PERMUTE, inputs, topk_ids, sorting=sorting, backend=backend
    )
    return outputs, src2dst, offsets.astype(dtype)


def moe_unpermute(
    inputs: jax.Array,
    src2dst: jax.Array,
    topk_ids: jax.Array,
    topk_weights: jax.Array,
    routed_scaling_factor: float | None = None,
    *,
    backend: BackendName = "auto",
) -> jax.Array:
    """Each token's weighted sum [tokens, hidden] of its experts' rows, accumulated in float32.

    Dropped routes add nothing. `topk_ids` is only checked against the shape of `topk_weights`.
    """
    factor = unpermute_factor(topk_ids, topk_weights, routed_scaling_factor)
    [out] = from_jax.run(
        UNPERMUTE, topk_weights, inputs, src2dst, routed_scaling_factor=factor, backend=backend
    )
    return out


def unpermute_factor(topk_ids: Any, topk_weights: Any, factor: float | None) -> float:
    if topk_ids.shape != topk_weights.shape:
        shapes = tuple(topk_ids.shape), tuple(topk_weights.shape)
        raise ValueError(f"`topk_ids` and `topk_weights` must have one shape, got {shapes}")
    return 1.0 if factor is None else factor


def _offset_dtype(int64: bool) -> Any:
    message = "`use_int64_offset` needs JAX's x64 mode: set jax_enable_x64, or keep int32 offsets"
    contracts.require(not int64 or jax.config.jax_enable_x64, message)
    return jnp.int64 if int64 else jnp.int32
