"""MoE routing: gating, sorting the routes by expert, and moving tokens there and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgdn import _contracts as contracts
from jaxgdn._contracts import Args
from jaxgdn._operation import Operation
from jaxgdn._xla import moe as xla
from pallas_kernels.moe import gating as gating_kernel
from pallas_kernels.moe import permute as permute_kernel
from pallas_kernels.moe import sort
from pallas_kernels.moe.gating import Gating


class Routing(NamedTuple):
    """What `route` returns, as JAX arrays or as tensors."""

    topk_weights: Any
    topk_ids: Any
    expert_offsets: Any
    src2dst: Any


def make_gating(top_k: int, scoring: str, renormalize: bool, scale: float) -> Gating:
    contracts.count("top_k", top_k)
    message = f"Invalid scoring function {scoring!r}: `scoring` must be 'softmax' or 'sigmoid'"
    contracts.require(scoring in ("softmax", "sigmoid"), message)
    return Gating(int(top_k), scoring, bool(renormalize), contracts.number("scale", scale))


def check_ids(x: Args, num_experts: int, **_: Any) -> None:
    ids = x["topk_ids"]
    message = (
        f"topk_ids must be int32, got {ids.dtype_name}; cast it with {contracts.cast(ids, 'int32')}"
    )
    contracts.require(ids.dtype_name == "int32", message, TypeError)
    contracts.count("num_experts", num_experts)


def _check_gating(x: Args, gating: Gating) -> None:
    contracts.rank(x["logits"], 2, "[tokens, experts]")
    contracts.floats(x, "logits", "bias")
    experts = x["logits"].shape[1]
    contracts.require(
        gating.top_k <= experts, f"`top_k` = {gating.top_k} exceeds the {experts} experts"
    )
    if "bias" in x:
        contracts.require(gating.scoring == "sigmoid", "`bias` needs scoring='sigmoid'")
        contracts.shape(x["bias"], (experts,), "[experts]")


def _check_permute(x: Args, num_experts: int, **_: Any) -> None:
    check_ids(x, num_experts)
    contracts.rank(x["inputs"], 2, "[tokens, hidden]")
    contracts.shape(x["topk_ids"], (x["inputs"].shape[0], None), "[tokens, top_k]")
    contracts.floats(x, "inputs")


def _check_unpermute(x: Args, **_: Any) -> None:
    contracts.rank(x["topk_weights"], 2, "[tokens, top_k]")
    routes = x["topk_weights"].size
    contracts.shape(x["inputs"], (routes, None), "[tokens * top_k, hidden]")
    contracts.indices(x["src2dst"], (routes,), "[tokens * top_k]")
    contracts.floats(x, "inputs", "topk_weights")


def _sort_obstacle(x: Args, num_experts: int, **_: Any) -> str | None:
    return sort.obstacle(x["topk_ids"].size, num_experts)


def _gating_obstacle(x: Args, gating: Gating) -> str | None:
    return gating_kernel.obstacle(x["logits"].shape[1], gating)


def _route_obstacle(x: Args, gating: Gating) -> str | None:
    return _gating_obstacle(x, gating) or sort.obstacle(x["logits"].shape[0] * gating.top_k, 1)


def _operation(name: str, check: Any, mosaic: Any, xla: Any, obstacle: Any) -> Operation:
    return Operation(name, check, {"mosaic": mosaic, "xla": xla}, obstacle)


PREPARE = _operation(
    "moe_permute_prepare", check_ids, sort.permute_prepare, xla.permute_prepare, _sort_obstacle
)
GATING = _operation(
    "topk_gating", _check_gating, gating_kernel.topk_gating, xla.topk_gating, _gating_obstacle
)
ROUTE = _operation("route", _check_gating, gating_kernel.route, xla.route, _route_obstacle)
PERMUTE = _operation(
    "moe_permute", _check_permute, permute_kernel.permute, xla.permute, _sort_obstacle
)
UNPERMUTE = _operation(
    "moe_unpermute", _check_unpermute, permute_kernel.unpermute, xla.unpermute, lambda x, **_: None
)


def moe_permute_prepare(
    topk_ids: jax.Array,
    num_experts: int,
    is_ep: bool = False,
    *,
    use_int64_offset: bool = False,
    backend: str = "auto",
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
    x = {"topk_ids": topk_ids}
    results = _sorted(PREPARE, x, num_experts, is_ep, use_int64_offset, backend)
    return results["expert_offsets"], results["src2dst"]


def topk_gating(
    logits: jax.Array,
    top_k: int,
    bias: jax.Array | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Picks each token's experts from router logits [tokens, experts], best first.

    Ties go to the lowest id, and a NaN score ranks as -1e30.

    Args:
      bias: [experts]. Added to sigmoid scores for the ranking, and not to the weights.
      scoring: "softmax" over all experts, or "sigmoid".
      renormalize: Whether to divide the weights by their sum.
      scale: Multiplies the weights last.

    Returns:
      float32 weights and int32 ids, both [tokens, top_k].
    """
    gating = make_gating(top_k, scoring, renormalize, scale)
    results = GATING({"logits": logits, "bias": bias}, backend, gating=gating)
    return results["topk_weights"], results["topk_ids"]


def route(
    logits: jax.Array,
    top_k: int,
    bias: jax.Array | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    backend: str = "auto",
) -> Routing:
    """`topk_gating` and then `moe_permute_prepare`, in one launch for a few tokens."""
    gating = make_gating(top_k, scoring, renormalize, scale)
    return Routing(**ROUTE({"logits": logits, "bias": bias}, backend, gating=gating))


def moe_permute(
    inputs: jax.Array,
    topk_ids: jax.Array,
    num_experts: int,
    is_ep: bool = False,
    *,
    use_int64_offset: bool = False,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Copies each token of `inputs` [tokens, hidden] to the rows of its experts.

    Returns:
      The rows [tokens * top_k, hidden], zero past the last expert's; `src2dst`; `expert_offsets`.
    """
    x = {"inputs": inputs, "topk_ids": topk_ids}
    results = _sorted(PERMUTE, x, num_experts, is_ep, use_int64_offset, backend)
    return results["outputs"], results["src2dst"], results["expert_offsets"]


def moe_unpermute(
    inputs: jax.Array,
    src2dst: jax.Array,
    topk_ids: jax.Array,
    topk_weights: jax.Array,
    routed_scaling_factor: float | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """Each token's weighted sum [tokens, hidden] of its experts' rows, accumulated in float32.

    Dropped routes add nothing. `topk_ids` is only checked against the shape of `topk_weights`.
    """
    x = {"inputs": inputs, "src2dst": src2dst, "topk_weights": topk_weights}
    scale = unpermute_scale(topk_ids, topk_weights, routed_scaling_factor)
    return UNPERMUTE(x, backend, scale=scale)["outputs"]


def unpermute_scale(topk_ids: Any, topk_weights: Any, factor: float | None) -> float:
    shapes = tuple(topk_ids.shape), tuple(topk_weights.shape)
    contracts.require(
        shapes[0] == shapes[1], f"`topk_ids` and `topk_weights` must have one shape, got {shapes}"
    )
    return 1.0 if factor is None else contracts.number("routed_scaling_factor", factor)


def _sorted(
    operation: Operation, x: Any, num_experts: int, is_ep: bool, int64: bool, backend: str
) -> Any:
    contracts.count("num_experts", num_experts)
    message = "`use_int64_offset` needs JAX's x64 mode: set jax_enable_x64, or keep int32 offsets"
    contracts.require(not int64 or jax.config.jax_enable_x64, message)
    results = operation(x, backend, num_experts=num_experts, is_ep=bool(is_ep), wide=False)
    offsets = results["expert_offsets"].astype(jnp.int64 if int64 else jnp.int32)
    return results | {"expert_offsets": offsets}
