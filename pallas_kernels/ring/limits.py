"""Which caches the ring kernels serve."""

from typing import Any

from pallas_kernels.mosaic.launch import shared_bytes
from pallas_kernels.ring import solve
from pallas_kernels.ring.block import checkpoint_of
from pallas_kernels.ring.checkpoint import Probing
from pallas_kernels.ring.records import Memory
from pallas_kernels.spec import Array, Device, Heads, Ring, head_size_obstacle

MAX_RING, MAX_DRAFT = 32, 16
BARRIER_BYTES = 1024


def ring_obstacle(
    pool: Array, ring: Ring, device: Device, max_draft: int = 1, **_: Any
) -> str | None:
    """Why the ring kernels cannot serve this cache, or None if they can."""
    heads = Heads.of(ring, pool)
    K, V = heads.K, heads.V
    if obstacle := head_size_obstacle(K, V):
        return obstacle
    if ring.length > MAX_RING:
        return f"the Mosaic kernels serve rings of up to {MAX_RING} records, not {ring.length}"
    if max_draft > MAX_DRAFT:
        return f"the Mosaic kernel verifies up to {MAX_DRAFT} drafts, not {max_draft}"
    # Mosaic declares one more byte.
    if shared_memory(pool, ring, device, max_draft) >= device.smem_bytes:
        sizes = f"{max_draft} drafts" if max_draft > 1 else "steps"
        return f"{sizes} at K = {K}, V = {V} with this ring do not fit in shared memory"
    return None


def shared_memory(pool: Array, ring: Ring, device: Device, tokens: int) -> int:
    """The most bytes that a ring kernel's block takes."""
    smem = Memory.of(pool, ring, device)
    checkpoint = checkpoint_of(pool, smem, None, None)
    throughout, *stages = map(
        shared_bytes, solve.scratch(checkpoint, Heads.of(ring, pool), Probing(2 * tokens))
    )
    scoped = max(throughout + max(stages), shared_bytes(checkpoint.fold_scratch()))
    return shared_bytes(smem) + scoped + BARRIER_BYTES
