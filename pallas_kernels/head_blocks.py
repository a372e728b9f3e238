"""The frame of kernels with one block for each value head of each row."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.intrinsics import await_inputs, peek
from pallas_kernels.launch import SM_COUNT, Results, launch, unravel
from pallas_kernels.model import Heads, is_live

#: Blocks that can start while the kernel before is still running.
RESIDENT_BLOCKS = 4 * SM_COUNT
#: The largest cluster that every Hopper GPU can schedule.
MAX_GROUP = 8
#: What these kernels update in place.
UPDATED = ("pool", "deltas", "keys", "log_decays", "cursors", "conv_state")

Body = Callable[[SimpleNamespace, jax.Array, jax.Array], None]


def group_obstacle(heads: Heads) -> str | None:
    if heads.group <= MAX_GROUP:
        return None
    return f"this kernel serves up to {MAX_GROUP} value heads for each key head, not {heads.group}"


def launch_heads(
    body: Body,
    x: Mapping[str, Any],
    *,
    name: str,
    heads: Heads,
    head_start: Body,
    set_up: Callable[[SimpleNamespace], None] = lambda r: None,
    scratch: Mapping[str, Any],
    outputs: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    meet: bool = False,
) -> Results:
    """Runs `body(refs, row, head)`.

    Before their inputs are ready, the first blocks call `head_start(refs, slot, head)` to prefetch.
    With `meet`, the blocks of a key head form a cluster, so that one of them can overwrite what
    all of them read: see `done_reading` and `await_group`.
    """
    grid, cluster = (x["slots"].shape[0], heads.HV), heads.group if meet else 1
    if cluster > 1:
        scratch = {**scratch, "group": plgpu.ClusterBarrier(collective_axes=("cluster",))}

    def frame(r: SimpleNamespace, block: jax.Array) -> None:
        row, head = unravel(block, grid)

        @pl.when(block < RESIDENT_BLOCKS)
        def _early() -> None:
            slot = peek(r.slots.at[row])
            pl.when(is_live(slot, r.pool))(lambda: head_start(r, slot, head))

        set_up(r)
        await_inputs()
        body(r, row, head)

    return launch(
        frame,
        name=name,
        blocks=grid[0] * grid[1],
        reads={k: v for k, v in x.items() if k not in UPDATED},
        updates={k: v for k, v in x.items() if k in UPDATED},
        outputs=outputs,
        scratch=scratch,
        cluster=cluster,
    )


def done_reading(r: SimpleNamespace) -> None:
    """Says that this block has read all that it shares with its group."""
    if hasattr(r, "group"):
        plgpu.barrier_arrive(r.group)


def await_group(r: SimpleNamespace) -> None:
    """Waits for `done_reading` from the whole group. A block that calls one must call both."""
    if hasattr(r, "group"):
        plgpu.barrier_wait(r.group)
