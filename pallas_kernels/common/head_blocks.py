"""The frame of kernels with one block for each value head of each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, commit_smem, peek, ptx_function
from pallas_kernels.mosaic.launch import launch, unravel
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.spec import Array, Heads, InPlace

#: The largest cluster that every GPU with clusters can schedule.
MAX_GROUP = 8


def resident_blocks() -> int:
    """Blocks that can start while the kernel before is still running."""
    return 4 * target.current().device.sms


def group_obstacle(heads: Heads) -> str | None:
    if heads.group <= MAX_GROUP:
        return None
    return f"this kernel serves up to {MAX_GROUP} value heads for each key head, not {heads.group}"


class Block(NamedTuple):
    heads: Heads
    row: jax.Array
    head: jax.Array
    pool: Ref
    slots: Ref
    slot: jax.Array
    #: Whether the blocks of a key head form a cluster, and the interpreter's barrier for that.
    meets: bool
    group: Ref | None

    def done_reading(self) -> None:
        """Says that this block has read all that it shares with its group."""
        if self.group is not None:
            plgpu.barrier_arrive(self.group)
        elif self.meets:
            ptx_function("barrier.cluster.arrive.relaxed.aligned;", "~{memory}")()

    def await_group(self, overwrites: jax.Array) -> None:
        """Follows `done_reading`. Waits until the rest of the group has said so too, or has ended.

        On a GPU only a block that `overwrites` what they read does, as that empties the L1 cache.
        """
        if self.group is not None:
            plgpu.barrier_wait(self.group)
        elif self.meets:
            pl.when(overwrites)(ptx_function("barrier.cluster.wait.aligned;", "~{memory}"))


def launch_heads(
    body: Callable[..., None],
    pool: InPlace,
    slots: Array,
    *buffers: Any,
    name: str,
    heads: Heads,
    head_start: Callable[..., None],
    set_up: Callable[..., None] = lambda *refs, again: None,
    meet: bool = False,
    few_registers: bool = False,
) -> tuple[Array, ...]:
    """Runs `set_up(*refs)` and then `body(block, *refs)`, with `refs` as for `launch`.

    Before their inputs are ready, the first blocks call `head_start(block, *refs)` to
    prefetch. With `meet`, the first head of each group can overwrite what all of them read. Their
    blocks then form a cluster. Without clusters one block takes them in turn, and the first last.
    """
    together = heads.group if meet else 1
    cluster, turns = (together, 1) if target.has("clusters") else (1, together)
    grid = slots.shape[0], heads.HV // turns
    simulated = cluster > 1 and target.interpreting()
    group = plgpu.ClusterBarrier(collective_axes=("cluster",)) if simulated else None

    def frame(index: jax.Array, pool: Ref, slots: Ref, group: Ref, *refs: Any) -> None:
        row, head = unravel(index, grid)
        last = head * turns + turns - 1

        def block_of(slot: jax.Array) -> Block:
            return Block(heads, row, last, pool, slots, slot, cluster > 1, group)

        @pl.when(index < resident_blocks())
        def _early() -> None:
            slot = peek(slots.at[row])
            pl.when(is_live(slot, pool))(lambda: head_start(block_of(slot), *refs))

        set_up(*refs, again=False)
        await_inputs()
        block = block_of(slots[row])

        def take_turn(i: jax.Array) -> None:
            body(block._replace(head=block.head - i), *refs)
            commit_smem()
            set_up(*refs, again=True)

        pl.loop(0, turns)(take_turn) if turns > 1 else body(block, *refs)

    size: dict[str, Any] = {"blocks": grid[0] * grid[1], "cluster": cluster}
    options = {"few_registers": few_registers, "shares_memory": False}
    return launch(frame, pool, slots, group, *buffers, name=name, **size, **options)
