"""A patched layer's training step on the direct route, down to the mock driver."""

from unittest import mock

import mock_driver
import pytest
from mock_gpu import HV, SIZE, STREAM, H, api

SIZES = (1, 200), (1, 64), (3, 70), (2, 1000)
#: The kernels that come before a scan.
SCAN = "documents", "prefill_queue"


def steps(driver):
    """For each size, the kernels of the two passes and how many modules are loaded after them."""
    gdn = api()
    import torch
    from hub_models import HIDDEN, build, linear_layers

    from jaxgdn.torch._runtime import recall

    layer, made = linear_layers(build("qwen3_5", (H, HV, SIZE, SIZE)))[0].bfloat16(), []
    # The CPU's allocator has a smaller boundary than CUDA's.
    with gdn.patch_transformers(layer, backend="mosaic"), mock.patch.object(recall, "BOUNDARY", 64):
        for size in SIZES:
            x = torch.zeros(*size, HIDDEN, dtype=torch.bfloat16)
            out = layer(x, seq_idx=torch.zeros(size))
            forward = driver.take()
            out.sum().backward()
            made.append((forward, driver.take(), driver.modules_loaded))
    return made


def names(launches):
    assert all(x.stream == STREAM for x in launches)
    return [x.kernel.partition("jaxgdn_")[2].partition("_mosaic")[0] for x in launches]


def test_one_compile_serves_a_training_step_of_any_size():
    pytest.importorskip("transformers")
    if reason := mock_driver.missing():
        pytest.skip(reason)
    with mock_driver.Worker() as worker:
        made = worker.run(steps)
    for forward, backward, loaded in made:
        assert loaded == made[0][2]
        assert names(forward) == [*["conv"] * 3, *SCAN, "prefill", "gated_norm"]
        rule = *SCAN, "retreat", "gradients", "repair"
        assert names(backward) == ["gated_norm_backward", *rule, *["conv_backward"] * 3]
