"""Attention over pages and over whole rows, against a float64 loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import backends

from jaxgdn._ops.attention.api import attention, paged_attention
from pallas_kernels.spec import PAGE, Pages


def attended(query, keys, values):
    scores = query @ keys.T / np.sqrt(keys.shape[1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ values / weights.sum(axis=-1, keepdims=True)


def check_pages(backend, starts, counts, length, heads, group, size, dtype=jnp.bfloat16):
    """Whatever no sequence holds is NaN, and so are the queries of padding."""
    rng, ends = np.random.default_rng(0), np.add(starts, counts)
    width = -(-ends.max() // PAGE)
    table = rng.permutation(len(starts) * width).reshape(-1, width)
    pools = np.full((2, table.size, heads, PAGE, size), np.nan, dtype)
    queries = np.full((len(starts), heads, length, group, size), np.nan, dtype)
    want = np.zeros(queries.shape)
    for i, (start, count) in enumerate(zip(starts, counts, strict=True)):
        own = rng.normal(size=(2, heads, ends[i], size)).astype(dtype)
        for t in range(ends[i] if count else 0):
            pools[:, table[i, t // PAGE], :, t % PAGE] = own[:, :, t]
        queries[i, :, :count] = 2 * rng.normal(size=(heads, count, group, size))
        for head, t in np.ndindex(heads, count):
            seen = own[:, head, : start + t + 1].astype(float)
            want[i, head, t] = attended(queries[i, head, t].astype(float), *seen)
    inputs = queries, Pages(*pools, table), np.array(starts), np.array(counts)
    got = paged_attention(*jax.tree.map(jnp.asarray, inputs), backend)
    errors = np.linalg.norm(np.asarray(got, float) - want, axis=-1)
    assert (errors <= 2 * jnp.finfo(dtype).eps.astype(float) * np.linalg.norm(want, axis=-1)).all()


@backends("xla", "interpret", "mosaic", "mosaic-portable")
def test_drafts_across_the_end_of_a_page(backend):
    check_pages(backend, [126, 9, 0], [3, 0, 1], length=3, heads=1, group=3, size=128)


@backends("xla", "mosaic", "mosaic-portable")
@pytest.mark.parametrize(
    ("starts", "counts", "length", "heads", "group", "size", "dtype"),
    [
        ([0, 100, 333], [64, 17, 50], 64, 2, 6, 64, jnp.float16),
        ([2000], [1], 1, 2, 8, 256, jnp.bfloat16),
        (range(0, 280, 4), [1] * 70, 1, 4, 1, 192, jnp.bfloat16),
    ],
    ids=["chunks", "split", "many"],
)
def test_pages(starts, counts, length, heads, group, size, dtype, backend):
    check_pages(backend, [*starts], counts, length, heads, group, size, dtype)


def test_rows_of_several_blocks_and_documents():
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, 300, heads, 8)).astype("f") for heads in (4, 2, 2))
    firsts = np.repeat([0, 200], [200, 100])
    got = np.asarray(attention(*map(jnp.asarray, (q, k, v, firsts[None])), "xla"))
    for t, head in np.ndindex(300, 4):
        seen = (x[0, firsts[t] : t + 1, head // 2].astype(float) for x in (k, v))
        np.testing.assert_allclose(got[0, t, head], attended(q[0, t, head], *seen), atol=1e-5)
