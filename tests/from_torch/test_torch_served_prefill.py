"""Prefill on the GPU as a server calls it: on views, on huge pools, and in padded graphs."""

import numpy as np
import pytest
from helpers import TOLERANCE, assert_close, assert_same_bits, backends, ints, offsets, qwen
from oracle import Oracle

torch = pytest.importorskip("torch")

from torch_helpers import capture, tensors  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

#: The elements from one slot to the next in Qwen3-Next's page-major pool.
PAGE = 19_316_736


def as_projected(model, tokens, backend):
    """qkv, a and b as column slices of wider rows, and the gates' parameters."""
    qkv, a, b, *gates = tensors(backend, *tokens)
    qkv = torch.cat([qkv, qkv[:, :256]], dim=1)[:, : model.width]
    if model.kda:
        return qkv, a, torch.cat([b, b], dim=1)[:, model.HV :], *gates
    b, a = torch.cat([b, a], dim=1).chunk(2, dim=1)
    return qkv, a, b, *gates


@backends("mosaic", "mosaic-split")
@pytest.mark.parametrize(
    "model", [qwen(H=2, HV=4, state="bfloat16"), qwen(H=4, HV=4, kda=True)], ids=str
)
def test_one_graph_serves_padded_batches_on_a_page_strided_pool(model, backend):
    """Slots from 112 on lie past int32. Many rows make "mosaic" use both of its kernels."""
    used, rows, count = ints(1, 111, 112, 113, 114, 115), 24, 1500
    tokens, [start] = model.tokens(count), tensors(backend, model.pool(len(used)))
    pages = start.new_full((116, PAGE), 7)
    pool = pages[:, 1024 : 1024 + start[0].numel()].view(116, *start.shape[1:])
    inputs = as_projected(model, tokens, backend)
    slots, cu, fresh, at, to = tensors(
        backend, *(np.full(rows + n, -1, np.int32) for n in (0, 1, 0, 0, 0))
    )
    options = {"save_at": at, "save_slots": to, "backend": backend}
    graph, (out, _) = capture(lambda: gdn.prefill(*inputs, pool, slots, cu, fresh, **options))

    def padded(values, fill):
        return ints(*values, *[fill] * (rows - len(values)))

    for lengths, own, new, cuts, saved in [
        ((1100, 70, 1), (4, 0, 2), (0, 1, 0), (1024, 30, 0), (5, 3, -1)),
        ((130,), (5,), (1,), (130,), (1,)),
        ((), (), (), (), ()),
    ]:
        batch = [padded(own, -1), offsets(*padded(lengths, 0)), padded(new, 0)]
        batch += [padded(cuts, 0), padded(saved, -1)]
        real = [np.where(x < 0, -1, used[x]) if i in (0, 4) else x for i, x in enumerate(batch)]
        for target, values in zip((slots, cu, fresh, at, to), tensors(backend, *real), strict=True):
            target.copy_(values)
        pool[used], reference = start, Oracle(start)
        out.fill_(np.nan)
        graph.replay()
        assert_close(out, reference.prefill(tokens, *batch), TOLERANCE)
        assert not out[sum(lengths) :].any()
        for slot, want in zip(used, reference.pool, strict=True):
            assert_close(pool[slot], want, TOLERANCE)
    pool[used] = 7
    assert all((page == 7).all() for page in pages)


@backends("mosaic")
def test_a_dense_pool_past_int32_and_a_grid_past_65535_blocks(backend):
    model, rows = qwen(H=16, HV=32, state="bfloat16"), 2100
    live, used = [0, 2050, 2099], [1, 4096, 4099]
    lengths, slots = np.zeros(rows, int), np.full(rows, -1, np.int32)
    lengths[[*live, 7]], slots[live] = (70, 300, 5, 9), used
    tokens, cu = model.tokens(lengths.sum()), offsets(*lengths)
    start, *indices = tensors(backend, model.pool(3), slots, cu)
    pool, reference = start.new_full((4100, *start.shape[1:]), 7), Oracle(start)
    pool[used], slots[live] = start, range(3)
    out, _ = gdn.prefill(*as_projected(model, tokens, backend), pool, *indices, backend=backend)
    assert_close(out, reference.prefill(tokens, slots, cu), TOLERANCE)
    assert_close(pool[used], reference.pool, TOLERANCE)
    pool[used] = 7
    assert all((part == 7).all() for part in pool.split(256))


@backends("mosaic-split")
def test_pieces_past_the_end_of_a_short_sequence_keep_its_state(backend):
    model = qwen(H=2, HV=4, log_rate=-7)
    tokens, slots, cu = model.tokens(4200), ints(0, 1), offsets(4200, 0)
    start, *indices = tensors(backend, model.pool(2), slots, cu)
    pool, reference = start.clone(), Oracle(start)
    out, _ = gdn.prefill(*as_projected(model, tokens, backend), pool, *indices, backend=backend)
    assert_close(out, reference.prefill(tokens, slots, cu), TOLERANCE)
    assert_close(pool[0], reference.pool[0], TOLERANCE)
    assert_same_bits(pool[1], start[1])
