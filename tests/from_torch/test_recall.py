"""A call gets the plan for its own tensors, whatever the call before it had."""

import mock_gpu
import pytest

torch = pytest.importorskip("torch")
from jaxgdn.torch._runtime.recall import Recall  # noqa: E402

CHANGES = {
    "shape": lambda x: x[:2],
    "rank": lambda x: x[..., None],
    "strides": lambda x: x.T,
    "dtype": lambda x: x.view(torch.int32),
    "offset": lambda x: x.as_strided(x.shape, x.stride(), 1),
    "absence": lambda x: None,
    "device": lambda x: x.to("meta"),
    "itself": lambda x: x.t_(),
}


def aligned():
    return mock_gpu.empty(3, 3, dtype="float32")


def described(*tensors):
    offsets = tuple(None if x is None else x.data_ptr() % 256 for x in tensors)
    layouts = [None if x is None else (x.shape, x.dtype, x.stride(), x.device) for x in tensors]
    return "settings", offsets, *layouts


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_change_is_seen(change, mode):
    recall = Recall(lambda *key: key)
    with mode():
        x, y = aligned(), aligned()
        for make in (lambda: [x, y], lambda: [x, CHANGES[change](y)], lambda: [x, x]):
            tensors = make()
            addresses = [z.data_ptr() for z in tensors if z is not None]
            for _ in range(2):
                assert recall.find(tensors, "settings") == (described(*tensors), addresses)


def test_each_signature_is_made_once():
    made = []
    recall, x = Recall(lambda *key: made.append(key)), aligned()
    for tensor in (x, x.T, aligned(), x.T):
        recall.find([tensor], "settings")
    assert made == [described(x), described(x.T)]
