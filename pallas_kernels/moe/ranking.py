"""Ranks a token's experts within a warp. Lane j holds the keys of experts j, j + 32 and so on."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.layouts import F32, I32, THREADS, WARP, iota
from pallas_kernels.mosaic.warps import warp_max
from pallas_kernels.spec import NAN_SCORE

#: The key of an expert that cannot be chosen.
LEAST = -(2**31)


def ranked(x: jax.Array) -> jax.Array:
    return jnp.where(x == x, x, NAN_SCORE)


def key_of(score: jax.Array) -> jax.Array:
    """An int32 that orders as the score does, and is above `LEAST`. Both zeros become 0."""
    bits = lax.bitcast_convert_type(ranked(score), I32)
    return jnp.where(bits < 0, LEAST - bits, bits)


def score_of(key: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(jnp.where(key < 0, LEAST - key, key), F32)


def first_maximum(keys: list[jax.Array], ids: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Each thread's largest key and the lowest id that has it, by a tree for a short chain."""
    if len(keys) == 1:
        return keys[0], ids[0]
    half = len(keys) // 2
    low, low_id = first_maximum(keys[:half], ids[:half])
    high, high_id = first_maximum(keys[half:], ids[half:])
    return jnp.maximum(low, high), jnp.where(high > low, high_id, low_id)


def winner(keys: list[jax.Array], ids: list[jax.Array]) -> jax.Array:
    """The lowest id that has the warp's largest key."""
    best, where = first_maximum(keys, ids)
    return -warp_max(jnp.where(best == warp_max(best), -where, LEAST))


def in_best_groups(
    keys: list[jax.Array], ids: list[jax.Array], size: int, groups: int, kept: int
) -> list[jax.Array]:
    """Rules out all but the `kept` groups of `size` experts whose best two have the highest sum."""
    lane = iota(THREADS) & (WARP - 1)

    def members(group: int) -> dict[int, jax.Array]:
        """The places in `keys` that hold some of a group, and in which lanes."""
        first, end = group * size, (group + 1) * size
        places = range(first // WARP, (end - 1) // WARP + 1)
        return {i: (ids[i] >= first) & (ids[i] < end) for i in places}

    def sum_of_best_two(group: int) -> jax.Array:
        own = [jnp.where(inside, keys[i], LEAST) for i, inside in members(group).items()]
        own_ids = [ids[i] for i in members(group)]
        best, where = first_maximum(own, own_ids)
        top = warp_max(best)
        first = -warp_max(jnp.where(best == top, -where, LEAST))
        rest = [jnp.where(e != first, key, LEAST) for e, key in zip(own_ids, own, strict=True)]
        return key_of(score_of(top) + score_of(warp_max(first_maximum(rest, own_ids)[0])))

    # Lane g counts the groups ahead of group g, which finds the last one that is kept.
    sums = [sum_of_best_two(group) for group in range(groups)]
    own, ahead = lane * 0 + LEAST, lane * 0
    for group, total in enumerate(sums):
        own = jnp.where(lane == group, total, own)
    for group, total in enumerate(sums):
        ahead += ((total > own) | ((total == own) & (lane > group))).astype(I32)
    last_sum, last = (warp_max(jnp.where(ahead == kept - 1, x, LEAST)) for x in (own, lane))

    allowed = list(keys)
    for group, total in enumerate(sums):
        stays = (total > last_sum) | ((total == last_sum) & (last >= group))
        for i, inside in members(group).items():
            allowed[i] = jnp.where(stays | ~inside, allowed[i], LEAST)
    return allowed
