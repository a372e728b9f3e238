"""A patched model's loss and gradients are those of the unpatched model."""

import copy
import functools

import pytest
from helpers import assert_close, relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from hub_models import CONFIGS, HIDDEN, KDA, build, linear_layers  # noqa: E402
from torch_helpers import on_backend  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::jaxgdn.FallbackWarning")
#: Every call has these sizes, so that XLA compiles little.
B, T = 2, 20
#: The lengths of the documents that are packed into those rows.
DOCUMENTS = [7, 2, 11, 15, 5]


def trainable(family="qwen3_5", backend="xla"):
    heads = (2, 2, 128, 128) if family in KDA else (1, 2, 128, 128)
    model = build(family, None if backend == "xla" else heads).to(on_backend(backend)).train()
    return model, torch.randint(3, 50, (B, T), device=model.device)


def gradients(model, loss):
    loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return {name: x.detach().double().cpu() for name, x in (found | {"loss": loss}).items()}


def trained(model, ids, **options):
    return gradients(model, model(ids, **{"labels": ids} | options).loss)


def assert_same(got, want):
    """A gradient far below the others is a sum that cancels, and has the rounding of its terms."""
    assert got.keys() == want.keys()
    least = torch.stack([x.norm() for x in want.values()]).median() / 100
    errors = {name: (got[name] - x).norm() / x.norm().clamp(least) for name, x in want.items()}
    assert not {name: error for name, error in errors.items() if not error < 2e-4}


def assert_as_accurate(got, rounded, exact):
    """As the unpatched model is in 16 bits: over all, and within a few times that in each part."""
    assert got.keys() == exact.keys()
    ours, theirs = (
        torch.tensor([relative_error(x[name], y) for name, y in exact.items()])
        for x in (got, rounded)
    )
    assert ours.median() < 1.5 * theirs.median()
    assert (ours < 4 * theirs.clamp(theirs.quantile(0.9))).all()


@pytest.mark.portability
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_with_padding_on_either_side(family):
    model, ids = trainable(family)
    mask = torch.ones_like(ids)
    mask[0, :6] = mask[1, -5:] = 0
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    run = functools.partial(trained, model, ids, labels=labels, attention_mask=mask)
    want = run()
    with gdn.patch_transformers(model):
        for use_cache in (False, True):
            assert_same(run(use_cache=use_cache), want)


@pytest.mark.parametrize(
    ("autocast", "family", "backend"),
    [
        (True, "qwen3_5", "xla"),
        pytest.param(True, "qwen3_5", "mosaic", marks=pytest.mark.gpu),
        pytest.param(False, "kimi_linear", "mosaic", marks=pytest.mark.gpu),
    ],
)
def test_16_bits(autocast, family, backend):
    model, ids = trainable(family, backend)
    ids = ids if backend == "xla" else torch.randint(3, 50, (B, 150), device=ids.device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        exact = trained(model.bfloat16().float(), ids)
    model.to(torch.float32 if autocast else torch.bfloat16)

    def run():
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids).loss
        return gradients(model, loss)

    rounded = run()
    with gdn.patch_transformers(model, backend=backend):
        assert_as_accurate(run(), rounded, exact)


def packed(ids, **options):
    """The documents, and the rows that transformers' collator makes of them."""
    documents = ids.flatten().split(DOCUMENTS)
    batch = transformers.DataCollatorWithFlattening(**options)(
        [{"input_ids": x} for x in documents]
    )
    rows = {name: x.view(B, T) for name, x in batch.items() if getattr(x, "ndim", 0) == 2}
    return documents, {
        name: x.to(ids.device) if torch.is_tensor(x) else x for name, x in (batch | rows).items()
    }


def each_alone(model, documents):
    total = sum(model(x[None], labels=x[None]).loss * (len(x) - 1) for x in documents)
    return gradients(model, total / sum(len(x) - 1 for x in documents))


@pytest.mark.portability
@pytest.mark.parametrize("names", ["position_ids", "seq_idx", "flash_attn_kwargs"])
def test_packed_documents_train_as_if_alone(names):
    model, ids = trainable()
    documents, batch = packed(ids, **{f"return_{names}": True})
    want = each_alone(model, documents)
    with gdn.patch_transformers(model):
        assert_same(gradients(model, model(**batch, use_cache=False).loss), want)
    assert not any(x._forward_pre_hooks for x in model.modules())


@pytest.mark.gpu
def test_packed_documents_on_the_kernels():
    model, ids = trainable(backend="mosaic")
    documents, batch = packed(ids)
    with torch.backends.cudnn.flags(allow_tf32=False):
        exact = each_alone(model.bfloat16().float(), documents)
    rounded = each_alone(model.bfloat16(), documents)
    model.gradient_checkpointing_enable()
    with gdn.patch_transformers(model, backend="mosaic"):
        got = gradients(model, model(**batch, use_cache=False).loss)
    assert_as_accurate(got, rounded, exact)


def test_each_packed_row_goes_on_from_its_last_document():
    model, _ = trainable()
    layer, x = linear_layers(model)[0], torch.randn(B, T + 1, HIDDEN)
    seq_idx = (torch.arange(T) >= torch.tensor([[T - 2], [4]])).int()
    want = torch.cat([layer(x[:1, T - 2 :])[:, -1:], layer(x[1:, 4:])[:, -1:]])
    cache = transformers.DynamicCache(config=model.config)
    with gdn.patch_transformers(layer):
        layer(x[:, :T], cache, seq_idx=seq_idx)
        with torch.no_grad():
            assert_close(layer(x[:, T:], cache), want.detach(), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, ids = trainable()
    documents, batch = packed(ids)
    want = each_alone(model, documents)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with gdn.patch_transformers(model):
        assert_same(gradients(model, model(**batch).loss), want)


@pytest.mark.parametrize(("patched_first", "family"), [(True, "qwen3_5"), (False, "kimi_linear")])
def test_lora(patched_first, family):
    peft = pytest.importorskip("peft")
    model, ids = trainable(family)
    twin, saved = copy.deepcopy(model), ["linear_attn.norm"] * patched_first
    names = [n for n, x in model.named_modules() if isinstance(x, torch.nn.Linear) and "attn" in n]

    def adapted(model):
        torch.manual_seed(0)
        options = {"init_lora_weights": False, "modules_to_save": saved}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=names, **options))

    if patched_first:
        gdn.patch_transformers(model)
    model = adapted(model)
    if not patched_first:
        gdn.patch_transformers(model)
    model.gradient_checkpointing_enable()
    assert_same(trained(model, ids), trained(adapted(twin), ids))


def test_hooked_modules_train():
    model, ids = trainable("kimi_linear")
    first, second = linear_layers(model)
    first.forget_gate.register_forward_hook(lambda _, x, decay: decay * (decay < decay.median()))
    second.o_norm.register_full_backward_hook(lambda _, found, __: tuple(2 * x for x in found))
    want = trained(model, ids)
    with gdn.patch_transformers(model):
        assert_same(trained(model, ids), want)


def test_gradients_flow_through_the_cache():
    model, _ = trainable()
    layer, x = linear_layers(model)[0], torch.randn(B, T + 2, HIDDEN)
    want = gradients(layer, layer(x)[:, T:].square().sum())
    cache = transformers.DynamicCache(config=model.config)
    with gdn.patch_transformers(layer):
        _, *steps = (layer(y, cache) for y in x.split([T, 1, 1], dim=1))
    assert_same(gradients(layer, torch.cat(steps).square().sum()), want)


def test_torch_compile():
    model, ids = trainable()
    layer, x = linear_layers(model)[0], torch.randn(B, T, HIDDEN)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with gdn.patch_transformers(layer):
        assert_same(*(gradients(layer, f(x, seq_idx=ids // 20).sum()) for f in (compiled, layer)))


def test_generation_sees_what_was_learned():
    model, ids = trainable()
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    options |= {"attention_mask": torch.ones_like(ids)}
    optimizer = torch.optim.SGD(linear_layers(model)[0].parameters(), 1.0)

    def logits():
        return torch.cat(model.eval().generate(ids, **options).logits)

    with gdn.patch_transformers(model):
        before = logits()
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step()
        after = logits()
    assert relative_error(after, before) > 0.1
    assert_close(after, logits(), 1e-4)
