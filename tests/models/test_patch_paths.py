"""A patched model keeps what its user attached, and no way of generating goes round the patch."""

import copy
import functools
import inspect

import pytest
from helpers import assert_close, compiled_backends

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from hub_models import HIDDEN, REAL_HEADS, build, linear_layers  # noqa: E402
from torch.nn.utils import parametrize, prune  # noqa: E402
from torch_helpers import on_backend  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402
from jaxgdn.torch._compat import transformers_layer  # noqa: E402

pytestmark = pytest.mark.portability
ROLLS_BACK = hasattr(transformers.Cache, "get_recurrent_states_to_keep")
needs_rollback = pytest.mark.skipif(not ROLLS_BACK, reason="it cannot roll a recurrent state back")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def forbid_their_recurrence(layer, monkeypatch):
    home = inspect.getmodule(type(layer))
    for name in [name for name in vars(home) if name.endswith(("delta_rule", "delta_attention"))]:
        monkeypatch.setattr(home, name, lambda *_, **__: pytest.fail("the patch was bypassed"))


def prompt_and_step(layer, config, x):
    cache = transformers.DynamicCache(config=config)
    return torch.cat([layer(x[:, :-1], cache), layer(x[:, -1:], cache)], dim=1)


def without_a_head(module, args, out):
    """It depends on the shape in which the layer gives the module its heads."""
    return out.index_fill(-2, torch.tensor([1], device=out.device), 0)


class Halved(torch.nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return (args[0] if self.inner is None else self.inner(*args)) / 2


def hook(layer, name):
    return getattr(layer, name).register_forward_hook(without_a_head)


def pre_hook(layer, name):
    return getattr(layer, name).register_forward_pre_hook(lambda _, x: tuple(-y for y in x))


def global_hook(layer, name):
    def run(module, *rest):
        return without_a_head(module, *rest) if module is getattr(layer, name) else None

    return torch.nn.modules.module.register_module_forward_hook(run)


def accelerate_hook(layer, name):
    hooks = pytest.importorskip("accelerate.hooks")
    halving = hooks.ModelHook()
    halving.post_forward = lambda module, out: out / 2
    hooks.add_hook_to_module(getattr(layer, name), halving)


def wrapper(layer, name):
    setattr(layer, name, Halved(getattr(layer, name)))


def own_forward(layer, name):
    module = getattr(layer, name)
    module.forward = lambda *args: type(module).forward(module, *args) / 2


def subclass(layer, name):
    cls = type(getattr(layer, name))
    halved = functools.wraps(cls.forward)(lambda *args: cls.forward(*args) / 2)
    getattr(layer, name).__class__ = type(cls.__name__, (cls,), {"forward": halved})


def pruning(layer, name):
    module = getattr(layer, name)
    prune.l1_unstructured(module, "weight" if "norm" in name else "dt_bias", 0.5)


def parametrization(layer, name):
    module, tensor = (layer, "A_log") if name == "norm" else (getattr(layer, name), "dt_bias")
    parametrize.register_parametrization(module, tensor, Halved())


CHANGES = hook, pre_hook, global_hook, accelerate_hook, wrapper, own_forward, subclass, pruning


@pytest.mark.parametrize(
    ("family", "name", "changes"),
    [
        ("qwen3_5", "norm", (*CHANGES, parametrization)),
        ("kimi_linear", "forget_gate", (*CHANGES, parametrization)),
        ("kimi_linear", "o_norm", (hook,)),
    ],
)
def test_a_change_to_a_module_whose_work_the_kernels_do_counts(family, name, changes, request):
    model, x = build(family), torch.randn(2, 6, HIDDEN)
    holder = getattr(linear_layers(model)[0], "forget_gate", linear_layers(model)[0])
    holder.dt_bias.normal_(3, 1)  # The decay then matters within six tokens.
    run = functools.partial(prompt_and_step, config=model.config, x=x)
    usual = run(linear_layers(model)[0])
    for change in changes:
        layer = copy.deepcopy(linear_layers(model)[0])
        with gdn.patch_transformers(layer):
            if handle := change(layer, name):
                request.addfinalizer(handle.remove)
            changed_later = run(layer)
        want = run(layer)
        with gdn.patch_transformers(layer):
            changed_first = run(layer)
        if handle:
            handle.remove()
        assert not torch.allclose(want, usual, atol=1e-3), change
        assert_close(changed_later, want, 1e-4)
        assert_close(changed_first, want, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["kimi_linear", "glm5_next"])
def test_hooks_on_the_kernels(family):
    model = build(family, REAL_HEADS[family]).to("cuda", torch.bfloat16)
    layer, x = linear_layers(model)[0], torch.randn(2, 70, HIDDEN).to("cuda", torch.bfloat16)
    for name in ("forget_gate", "o_norm"):
        hook(layer, name)
    want = prompt_and_step(copy.deepcopy(layer).float(), model.config, x.float())
    with gdn.patch_transformers(layer, backend="mosaic"):
        assert_close(prompt_and_step(layer, model.config, x).float().cpu(), want.cpu(), 2e-2)


def test_a_step_is_one_launch_while_nothing_is_attached(monkeypatch):
    model, x = build("kimi_linear"), torch.randn(2, 6, HIDDEN)
    layer = linear_layers(model)[0]
    monkeypatch.setattr(transformers_layer, "_in_steps", pytest.fail)
    monkeypatch.setattr(transformers_layer, "_raw", pytest.fail)
    want = prompt_and_step(layer, model.config, x)
    with gdn.patch_transformers(layer):
        hook(layer, "o_norm").remove()
        assert_close(prompt_and_step(layer, model.config, x), want, 1e-4)


def test_a_layer_with_another_forward_is_refused():
    model = build("qwen3_5")
    subclass(model.model.layers[2], "linear_attn")
    with pytest.raises(ValueError, match=r"layers\.2\.linear_attn' has a `forward` that replaces"):
        gdn.patch_transformers(model)


def test_the_patch_outlasts_a_reset_of_every_forward(monkeypatch):
    """That is what a model with `use_kernels` does in `train` and `eval`."""
    model, ids = build("qwen3_5"), torch.randint(50, (2, 5))
    want = model(ids).logits
    with gdn.patch_transformers(model), monkeypatch.context() as forbidding:
        for layer in linear_layers(model):
            del layer.forward
        forbid_their_recurrence(layer, forbidding)
        assert_close(model(ids).logits, want, 1e-4)
    assert torch.equal(model(ids).logits, want)


@compiled_backends
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_cache_that_records_its_past(family, backend, monkeypatch):
    device, dtype = on_backend(backend), torch.float32 if backend == "xla" else torch.bfloat16
    model = build(family, None if backend == "xla" else REAL_HEADS[family]).to(device, dtype)
    layer, x = linear_layers(model)[0], torch.randn(2, 14, HIDDEN).to(device, dtype)
    want = copy.deepcopy(layer).float()(x.float()).cpu()
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(**{"recurrent_states_to_keep": 3} if ROLLS_BACK else {})
    forbid_their_recurrence(layer, monkeypatch)
    # Each round has the sizes of its calls, and the number of its last tokens that are rejected.
    rounds = [([2], 1), ([1], 0), ([5], 3), ([3], 3), ([1, 1, 1], 2), ([2, 1], 2), ([5], 0)]
    start = 0
    with gdn.patch_transformers(layer, backend=backend):
        for sizes, rejected in rounds:
            kept = sum(sizes) - rejected
            tokens = x[:, start : start + sum(sizes)].clone()
            tokens[:, kept:] *= -9
            if not ROLLS_BACK:
                tokens, sizes, rejected = tokens[:, :kept], kept, 0
            if tokens.numel():
                got = torch.cat([layer(y, cache) for y in tokens.split(sizes, dim=1)], dim=1)
                cache.layers[0].crop(-rejected)
            if kept:
                pair = got[:, :kept].float().cpu(), want[:, start : start + kept]
                assert_close(*pair, 1e-4 if backend == "xla" else 2e-2)
            start += kept


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 5},
        pytest.param({"prompt_lookup_num_tokens": 3}, marks=needs_rollback),
        pytest.param({"assistant_model": True}, marks=needs_rollback),
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_runs_on_jaxgdn(options, monkeypatch):
    model, ids = build("qwen3_5"), torch.tensor([[3, 4, 5, 6, 7, 3, 4, 5, 6, 3]])
    usual = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    want, assistant = model.generate(ids, **usual), copy.deepcopy(model)
    assistant.lm_head.weight += 0.1 * torch.randn_like(model.lm_head.weight)  # It errs at times.
    options = {key: assistant if value is True else value for key, value in options.items()}
    forbid_their_recurrence(linear_layers(model)[0], monkeypatch)
    with gdn.patch_transformers(model), gdn.patch_transformers(assistant):
        got = model.generate(ids, **usual, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.cat(got.logits), torch.cat(want.logits), 1e-4)
