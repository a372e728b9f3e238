"""Outside checks: Hugging Face's own layers, with small configs and random weights."""

import copy
import inspect
from itertools import pairwise

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, backends, compiled_backends, ints, relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from hub_models import CONFIGS, HIDDEN, REAL_HEADS, build, linear_layers  # noqa: E402
from torch_helpers import on_backend  # noqa: E402

import jaxgdn  # noqa: E402
import jaxgdn.torch as gdn  # noqa: E402

pytestmark = pytest.mark.portability


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@backends("xla", "interpret", "mosaic")
def test_64_decode_steps_on_a_qwen35_layers_activations(backend):
    layer, steps = build("qwen3_5", (1, 2, 64, 64)).model.layers[0].linear_attn, 64
    hidden = torch.randn(1, steps, HIDDEN)
    qkv = torch.nn.functional.silu(layer.conv1d(layer.in_proj_qkv(hidden).mT)[..., :steps]).mT
    a, b = layer.in_proj_a(hidden), layer.in_proj_b(hidden)
    q, k, v = (x.unflatten(-1, (-1, 64)) for x in qkv.split([64, 64, 128], dim=-1))
    g = -layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)
    recurrent = inspect.getmodule(layer).torch_recurrent_gated_delta_rule
    inputs = q.repeat(1, 1, 2, 1), k.repeat(1, 1, 2, 1), v
    want, state = recurrent(
        *inputs, g=g, beta=b.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
    )

    def step(pool, token):
        gates = layer.A_log.numpy(), layer.dt_bias.numpy()
        return jaxgdn.decode(*token, *gates, pool, ints(0), backend=backend)[::-1]

    pool, out = jax.lax.scan(
        step, jnp.zeros((1, 2, 64, 64)), [x.transpose(0, 1).numpy() for x in (qkv, a, b)]
    )
    assert_close(out[:, 0, 0], want[0])
    assert_close(pool, state.mT)


@compiled_backends
def test_a_whole_moe_block(backend):
    block, hidden = (
        build("qwen3_next", num_experts=6, mlp_only_layers=[]).model.layers[0].mlp,
        torch.randn(1, 19, HIDDEN),
    )
    shared = torch.sigmoid(block.shared_expert_gate(hidden)) * block.shared_expert(hidden)
    x, router = hidden[0].numpy(), block.gate.weight.numpy()
    gate_up, down = (w.mT.numpy() for w in (block.experts.gate_up_proj, block.experts.down_proj))

    weights, ids, starts, _ = jaxgdn.route(x @ router.T, 2, backend=backend)
    rows, src2dst, _ = jaxgdn.moe_permute(x, ids, 6, backend=backend)
    gate, up = jnp.split(
        jax.lax.ragged_dot(rows, gate_up, jnp.diff(starts), precision="highest"), 2, axis=1
    )
    rows = jax.lax.ragged_dot(jax.nn.silu(gate) * up, down, jnp.diff(starts), precision="highest")
    out = jaxgdn.moe_unpermute(rows, src2dst, ids, weights, backend=backend)
    assert_close(out + shared[0].numpy(), block(hidden)[0])


def logits_of(model, ids, mask, between=lambda: None):
    """For a left-padded prompt, then single cached steps, then three tokens at once."""
    cache, parts = None, []
    for start, end in ((0, 70), (70, 71), (71, 72), (72, 75), (75, 76)):
        result = model(
            ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True
        )
        cache = result.past_key_values
        parts.append(result.logits)
        if end == 72:
            between()
    return torch.cat(parts, dim=1)[mask.bool()]


def usual_dtypes(backend, dtype, other, marks=()):
    """Every family in one dtype, and one family in the other."""
    cases = [*((dtype, family) for family in CONFIGS), (other, "qwen3_5")]
    return [pytest.param(*x, backend, marks=marks, id=f"{x[0]}-{x[1]}-{backend}") for x in cases]


@pytest.mark.parametrize(
    ("dtype", "family", "backend"),
    usual_dtypes("xla", torch.float32, torch.bfloat16)
    + usual_dtypes("mosaic", torch.bfloat16, torch.float32, pytest.mark.gpu),
)
@pytest.mark.filterwarnings("error::jaxgdn.FallbackWarning", "ignore:.*not float32")
def test_patched_logits(dtype, family, backend):
    device = on_backend(backend)
    exact = (
        build(family, None if backend == "xla" else REAL_HEADS[family]).to(device, dtype).float()
    )
    model, ids = copy.deepcopy(exact).to(dtype), torch.randint(50, (2, 76), device=device)
    mask = (torch.arange(76) >= torch.tensor([[0], [9]])).to(device, torch.int64)
    with torch.backends.cudnn.flags(allow_tf32=False):
        want, unpatched = logits_of(exact, ids, mask), logits_of(model, ids, mask)
        # The Mosaic prefill kernel does not take float32.
        chosen = "auto" if (backend, dtype) == ("mosaic", torch.float32) else backend
        with gdn.patch_transformers(model, backend=chosen) as patch:
            assert len(patch.layers) == 2 and torch.equal(logits_of(exact, ids, mask), want)
            patched = logits_of(model, ids, mask)
            undone_midway = logits_of(model, ids, mask, patch.undo)
        assert torch.equal(logits_of(model, ids, mask), unpatched) and not torch.equal(
            patched, unpatched
        )
    allowed = max(1e-4, 1.5 * relative_error(unpatched, want))
    assert relative_error(patched, want) < allowed and relative_error(undone_midway, want) < allowed


def test_beam_search_reorders_our_states():
    model, ids = build("qwen3_5"), torch.randint(50, (2, 5))
    options = {"attention_mask": torch.ones_like(ids), "num_beams": 2, "max_new_tokens": 5}
    want = model.generate(ids, **options)
    with gdn.patch_transformers(model):
        assert torch.equal(model.generate(ids, **options), want)


def test_patching_names_what_stops_it():
    with pytest.raises(ValueError, match="Linear has no layer"):
        gdn.patch_transformers(torch.nn.Linear(1, 1))
    model = build("qwen3_5")
    with gdn.patch_transformers(model), pytest.raises(ValueError, match="already patched"):
        gdn.patch_transformers(model)
    model.model.layers[2].linear_attn.norm.bias = torch.nn.Parameter(torch.ones(16))
    with pytest.raises(ValueError, match=r"unknown tensor 'norm\.bias'"):
        gdn.patch_transformers(model)
    del model.model.layers[2].linear_attn.in_proj_z
    with pytest.raises(ValueError, match=r"layers\.2\.linear_attn' has no 'in_proj_z'"):
        gdn.patch_transformers(model)
    assert "forward" not in vars(model.model.layers[0].linear_attn)


def labels(cuts):
    """`seq_idx`, whose labels need only differ from their neighbours."""
    lengths = torch.tensor(sorted({*cuts})).diff()
    return (torch.arange(len(lengths)) % 2).repeat_interleave(lengths)[None].int()


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("cuts", [[0, 5, 12], [0, 5, 5, 10, 12, 12]], ids=str)
@pytest.mark.parametrize("names", ["cu_seq_lens_q", "seq_idx", "cu_seqlens seq_idx"])
def test_packed_sequences_are_as_if_alone(family, cuts, names):
    model, x, names = build(family), torch.randn(1, 13, HIDDEN), names.split()
    layer, offsets = linear_layers(model)[0], torch.tensor(cuts, dtype=torch.int32)
    packing = {name: labels(cuts) if name == "seq_idx" else offsets for name in names}
    pieces = [x[:, start : 13 if end == 12 else end] for start, end in pairwise(sorted({*cuts}))]
    want = torch.cat([layer(piece) for piece in pieces], dim=1)
    cache = transformers.DynamicCache(config=model.config)
    with gdn.patch_transformers(model):
        assert_close(layer(x[:, :12], **packing), want[:, :12], 1e-4)
        assert_close(layer(x[:, :12], cache, **packing), want[:, :12], 1e-4)
        with pytest.raises(ValueError, match=f"`{names[0]}` can pack"):
            layer(x[:, :12], cache, **packing)
        assert_close(layer(x[:, 12:], cache), want[:, 12:], 1e-4)  # The last sequence goes on.


def test_seq_idx_packs_each_row_and_is_checked():
    layer, x = frozen_layer(), torch.randn(2, 6, HIDDEN)
    seq_idx = torch.tensor([[0, 0, 0, 0, 0, 1], [1, 1, 1, 1, 2, 2]])
    want = torch.cat([layer(y[None]) for y in x.flatten(0, 1).split([5, 1, 4, 2])], dim=1)
    with gdn.patch_transformers(layer):
        assert_close(layer(x, seq_idx=seq_idx), want.view_as(x), 1e-4)
        with pytest.raises(ValueError, match=r"`seq_idx` must have shape .* \(2, 6\)"):
            layer(x, seq_idx=seq_idx[:1])
        with pytest.raises(ValueError, match="`cu_seq_lens_q` and `seq_idx` must agree"):
            layer(x, seq_idx=seq_idx, cu_seq_lens_q=torch.tensor([0, 6, 12]))
        for offsets in ([0, 7, 6, 12], [0, 6, 13], [[0, 12]]):
            with pytest.raises(ValueError, match=r"`cu_seq_lens_q` must (rise|be integers)"):
                layer(x, cu_seq_lens_q=torch.tensor(offsets))


@pytest.mark.parametrize("name", ["cu_seq_lens_q", "seq_idx"])
def test_a_packed_model_keeps_its_cache_on(name):
    model = build("qwen3_5", layer_types=["linear_attention"] * 2 + ["full_attention"])
    ids, cu = torch.randint(50, (1, 12)), torch.tensor([0, 5, 12], dtype=torch.int32)
    want = model(ids[:, 5:], output_hidden_states=True).hidden_states[2]
    packing = {name: labels([0, 5, 12]) if name == "seq_idx" else cu}
    with gdn.patch_transformers(model):
        got = model(ids, **packing, output_hidden_states=True)
    assert got.past_key_values is not None
    assert_close(got.hidden_states[2][:, 5:], want, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_model_placed_with_a_device_map(family, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = build(family), torch.randint(50, (1, 6))
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["lm_head", *(f"model.{x}" for x, _ in model.model.named_children())], "cpu"
    )
    del places["model.layers"]
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu", "model.layers.2": "cpu"}
    placed = type(model).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "off"
    )

    def logits(model):
        first = model(ids[:, :5])
        last = model(ids[:, 5:], past_key_values=first.past_key_values)
        return torch.cat([first.logits, last.logits], dim=1)

    want = logits(placed)
    with gdn.patch_transformers(placed):
        got = logits(placed)
        with pytest.raises(ValueError, match="already patched"):
            gdn.patch_transformers(placed)
    assert_close(got, logits(model), 1e-4)
    assert not torch.equal(got, want) and torch.equal(logits(placed), want)
    assert all(x.is_meta for x in linear_layers(placed)[0].parameters())


def frozen_layer(family="qwen3_5"):
    return linear_layers(build(family))[0].requires_grad_(False)


def test_forward_mode_raises():
    layer, hidden, ad = frozen_layer(), torch.randn(1, 3, HIDDEN), torch.autograd.forward_ad
    patch = gdn.patch_transformers(layer)
    with patch, ad.dual_level(), pytest.raises(RuntimeError, match="no gradients"):
        layer(ad.make_dual(hidden, hidden))
