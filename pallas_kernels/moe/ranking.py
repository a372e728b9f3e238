"""Ranks a token's experts within a warp. Lane j holds the keys of experts j, j + 32 and so on."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import pick, put
from pallas_kernels.mosaic.launch import ceil_div
from pallas_kernels.mosaic.layouts import F32, I32, THREADS, WARP, WARPS, full, iota
from pallas_kernels.mosaic.warps import sync_warp, warp_ballot, warp_max, warp_previous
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


def winner(keys: list[jax.Array], ids: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The warp's largest key, and the lowest id that has it."""
    own, where = first_maximum(keys, ids)
    top = warp_max(own)
    return top, -warp_max(jnp.where(own == top, -where, LEAST))


def runs_shape(experts: int) -> tuple[int, int]:
    """Of the shared memory for `best`. Runs start an odd number of words apart, in other banks."""
    return WARPS, WARP * (ceil_div(experts, WARP) | 1)


def best(keys: list[jax.Array], count: int, runs_smem: Ref) -> tuple[jax.Array, jax.Array]:
    """Gives lane j the j-th largest key and its id, for j under `count`. Ties go to the lowest id.

    The keys are dealt out anew, a run of consecutive experts to each lane, so that a tie goes to
    the lowest lane. Each lane sorts its run, and the warp merges the runs. Only keys take part in
    that, because an id would more than double the work. A lane looks its own up at the end.
    """
    lane, warp = iota(THREADS) & (WARP - 1), iota(THREADS) >> 5
    if count == 1:
        return winner(keys, [lane + i * WARP for i in range(len(keys))])
    length, stride = len(keys), runs_smem.shape[1] // WARP
    for i, key in enumerate(keys):
        runs, rest = divmod(i * WARP, length)
        gaps = (runs + lax.div(lane + rest, length)) * (stride - length)
        put(runs_smem, warp, lane + i * WARP + gaps, value=key)
    sync_warp()

    def run_of(owner: jax.Array) -> list[jax.Array]:
        return [pick(runs_smem, warp, owner * stride + i) for i in range(length)]

    key, owner, copies = _merge(_descending(run_of(lane)), count)
    expert = (owner + 1) * length
    for other in run_of(owner):  # Steps back over the wanted copy of the key, and all after it.
        copies = jnp.where(other != key, copies, copies - 1)
        expert += copies >> 31
    sync_warp()  # Every lane has read the runs before another token's replace them.
    return key, expert


def _descending(keys: list[jax.Array]) -> list[jax.Array]:
    """Each thread sorts its own keys, by Batcher's odd-even merges."""
    keys, size = list(keys), len(keys)
    for level in range((size - 1).bit_length()):
        half = 1 << level
        for gap in (half >> i for i in range(level + 1)):
            for a, b in zip(range(size), range(gap, size), strict=False):
                if a // (2 * half) == b // (2 * half) and (a // gap) % 2 == (gap < half):
                    keys[a], keys[b] = jnp.maximum(keys[a], keys[b]), jnp.minimum(keys[a], keys[b])
    return keys


def _merge(run: list[jax.Array], count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes the largest head of the lanes' descending runs `count` times.

    Lane j gets the j-th key, the lane that had it, and how many copies of it that lane gave before.
    """
    lane = iota(THREADS) & (WARP - 1)
    own_bit, least = full((THREADS,), 1, dtype=I32) << lane, full((THREADS,), LEAST, dtype=I32)
    up_to_own = own_bit | (own_bit - 1)
    key = holders = least
    for j in range(count):
        top = warp_max(run[0])
        tied = warp_ballot(run[0] == top)
        key, holders = jnp.where(lane == j, top, key), jnp.where(lane == j, tied, holders)
        gives = (tied & up_to_own) == own_bit
        run = [jnp.where(gives, y, x) for x, y in itertools.pairwise([*run, least])][: count - j]
    # The holders of a key change just when the lowest of them has given its last copy.
    changes = warp_ballot((key != warp_previous(key)) | (holders != warp_previous(holders))) | 1
    return key, _highest_bit(holders & -holders), lane - _highest_bit(changes & up_to_own)


def _highest_bit(x: jax.Array) -> jax.Array:
    return 31 - lax.clz(x)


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
        top, first = winner(own, own_ids)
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
