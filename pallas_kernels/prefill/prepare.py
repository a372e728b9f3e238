"""What a chunk needs that does not depend on the state."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.layouts import floats
from pallas_kernels.mosaic.tensor_cores import matmul, matmuls, narrow
from pallas_kernels.mosaic.tiles import tiles
from pallas_kernels.prefill import gdn, inverse, kda
from pallas_kernels.prefill.problem import F16, Chunk, Problem, Span
from pallas_kernels.spec import CHUNK


def memory(problem: Problem, *copies: int) -> tuple[Chunk, Any]:
    """The shared memory of `prepare`: a chunk and its scratch, or stacks of them."""
    count = problem.key_tiles
    keys = tiles(*copies, count, dtype=problem.key_dtype)
    mixers = tiles(*copies, max(count + 1, 3), dtype=F16)
    chunk = Chunk(keys, keys, mixers, floats(*copies, problem.scales, CHUNK))
    if problem.heads.kda:
        return chunk, tiles(*copies, max(count, 2), dtype=F16)
    return chunk, floats(*copies, len(gdn.VECTORS), CHUNK)


def prepare(span: Span, chunk: Chunk, scratch: Ref) -> None:
    """One warpgroup fills `chunk`. It ends with `plgpu.commit_smem`."""
    pairs = (kda if span.problem.heads.kda else gdn).pairs(span, chunk, scratch)
    head, tail = inverse.invert(pairs.keys, pairs.spare)
    queries = pairs.spare[-1]
    sync()
    store(queries, pairs.queries)
    plgpu.commit_smem()
    to_output = narrow(matmul([(narrow(tail, F16), queries.T), (head, queries.T)]), F16)
    to_state = matmuls(*((products, None) for products in pairs.to_state(head, tail)))
    sync()
    for i, mixer in enumerate([*to_state, to_output]):
        store(chunk.mixers.at[i], mixer)
    plgpu.commit_smem()
