"""What a chunk needs that does not depend on the state."""

from typing import Any

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import commit_smem, sync
from pallas_kernels.mosaic.layouts import floats
from pallas_kernels.mosaic.products.tile_products import begin, finish, gram, multiply
from pallas_kernels.mosaic.tiles import put, tiles
from pallas_kernels.prefill import exact, gdn, inverse, kda
from pallas_kernels.prefill.problem import F16, Chunk, Problem, Span
from pallas_kernels.spec import CHUNK


def memory(problem: Problem, *copies: int) -> tuple[Chunk, Any]:
    """The shared memory of `prepare`: a chunk and its scratch, or stacks of them."""
    count = problem.key_tiles
    keys = tiles(*copies, count, dtype=problem.key_dtype)
    mixers = tiles(*copies, max(problem.mixers, 4 - problem.heads.kda), dtype=F16)
    chunk = Chunk(keys, keys, mixers, floats(*copies, problem.scales, CHUNK))
    if problem.heads.kda:
        return chunk, tiles(*copies, max(count, 2), dtype=F16)
    return chunk, floats(*copies, len(gdn.VECTORS), CHUNK)


def prepare(span: Span, chunk: Chunk, scratch: Ref, same_keys: Any = False) -> None:
    """One warpgroup fills `chunk`. It awaits all its fetches, and ends with `commit_smem`.

    `same_keys` says that `chunk` was last prepared for the same tokens and key head.
    """
    problem = span.problem
    if problem.heads.kda:
        pairs = kda.pairs(span, chunk, scratch)
    else:
        pairs = gdn.pairs(span, chunk, scratch, same_keys)
    head, tail = inverse.invert(pairs.keys, pairs.spare, span.length)
    queries = chunk.mixers.at[problem.key_tiles]
    to_state = multiply(*pairs.to_state(head, tail))
    sync()
    to_output = begin(gram([tail, head], 2 * [queries]))
    for i, mixer in enumerate(to_state):
        put(chunk.mixers.at[i], mixer)
    strained = exact.is_strained(problem, chunk.scales) if problem.may_reflect else None
    [to_output] = finish([to_output])
    sync()
    put(queries, to_output)
    if strained is not None:
        exact.mark(problem, chunk, strained)
    commit_smem()
