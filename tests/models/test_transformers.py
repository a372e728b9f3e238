"""Outside checks: Hugging Face's own layers, with small configs and random weights."""

import copy
import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, backends, compiled_backends, ints, offsets, relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from torch_helpers import on_backend  # noqa: E402

import jaxgdn  # noqa: E402
import jaxgdn.torch as gdn  # noqa: E402

pytestmark = pytest.mark.portability
HIDDEN = 32


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def build(family, size=16, H=2):
    options = {
        "vocab_size": 50,
        "hidden_size": HIDDEN,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": H,
        "linear_num_value_heads": 2 * H,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "initializer_range": 0.2,
    }
    torch.manual_seed(0)
    if family == "qwen3_5":
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**options))
    else:
        experts = {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8,
        }
        config = transformers.Qwen3NextConfig(
            **options, **experts, mlp_only_layers=[0, 1, 2] if family == "qwen3_next" else []
        )
        model = transformers.Qwen3NextForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith(
            ("A_log", "linear_attn.norm.weight")
        ):  # A long memory, and a weight that matters.
            parameter.normal_(-3 if name.endswith("A_log") else 1, 0.5)
    return model.eval()


@backends("xla", "interpret", "mosaic")
def test_64_decode_steps_on_a_qwen35_layers_activations(backend):
    layer, steps = build("qwen3_5", size=64, H=1).model.layers[0].linear_attn, 64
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
    block, hidden = build("qwen3_next_moe").model.layers[0].mlp, torch.randn(1, 19, HIDDEN)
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


@backends("xla", "mosaic")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_patched_logits(dtype, family, backend):
    device = on_backend(backend)
    exact = build(family, size=16 if backend == "xla" else 128).to(device, dtype).float()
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
    with gdn.patch_transformers(model):
        with pytest.raises(ValueError, match="already patched"):
            gdn.patch_transformers(model)
        with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradients"):
            model.train()(torch.tensor([[1]]))
    del model.model.layers[2].linear_attn.in_proj_z
    with pytest.raises(ValueError, match=r"layers\.2\.linear_attn' has no 'in_proj_z'"):
        gdn.patch_transformers(model)
    assert "forward" not in vars(model.model.layers[0].linear_attn)


@pytest.mark.parametrize(("family", "shard"), [("qwen3_5", "1GB"), ("qwen3_next", "20KB")])
def test_a_loaded_layer_matches_the_original(family, shard, tmp_path):
    model, hidden = build(family), torch.randn(1, 12, HIDDEN)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "20KB")
    layer, x = jaxgdn.Layer.load(tmp_path, 2), hidden[0].numpy()
    prompt, state = layer.prefill(x[:11], layer.init_state(1), ints(0), offsets(11))
    step, _ = layer.decode(x[11:], state, ints(0))
    assert_close(np.concatenate([prompt, step]), model.model.layers[2].linear_attn(hidden)[0], 1e-4)


def test_loading_names_the_faulty_tensor(tmp_path):
    build("qwen3_5").bfloat16().save_pretrained(tmp_path)
    assert jaxgdn.Layer.load(tmp_path, 0).qkv_proj.dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="full-attention"):
        jaxgdn.Layer.load(tmp_path, 1)
    file, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    config.write_text(json.dumps({"text_config": json.loads(config.read_text())}))
    tensors = {
        k: v.clone() for k, v in load_file(file).items() if not k.endswith("0.linear_attn.A_log")
    }
    save_file(
        {k: v[1:] if k.endswith("2.linear_attn.dt_bias") else v for k, v in tensors.items()}, file
    )
    with pytest.raises(ValueError, match=r"layers\.0\.linear_attn\.A_log` is missing"):
        jaxgdn.Layer.load(tmp_path, 0)
    with pytest.raises(
        ValueError, match=r"layers\.2\.linear_attn\.dt_bias` must have shape \(4,\), got \(3,\)"
    ):
        jaxgdn.Layer.load(tmp_path, 2)


def frozen_layer(family="qwen3_5"):
    return build(family).model.layers[0].linear_attn.requires_grad_(False)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_each_gradient_is_right_or_raises(family):
    layer, hidden = frozen_layer(family), torch.randn(1, 3, HIDDEN)
    for name, source in [("hidden", hidden), *layer.named_parameters()]:
        with torch.enable_grad():
            source.requires_grad_()
            want = layer(hidden)
            with gdn.patch_transformers(layer):
                got = layer(hidden)
            assert_close(got.detach(), want.detach(), 1e-4)
            if name == "out_proj.weight":
                assert_close(*(torch.autograd.grad(y.sum(), source)[0] for y in (got, want)), 1e-4)
            else:
                with pytest.raises(RuntimeError, match="no gradients: undo the patch"):
                    got.sum().backward()
        source.requires_grad_(False)


def test_a_gradient_through_the_cache_raises():
    model, (prompt, token) = build("qwen3_5"), torch.randn(1, 6, HIDDEN).split(5, dim=1)
    layer = model.model.layers[0].linear_attn.requires_grad_(False)

    def last_step(prompt):
        cache = transformers.DynamicCache(config=model.config)
        # By the last step, the prompt has left the conv's window.
        return [layer(x, cache) for x in (prompt, *[token] * 6)][-1]

    want = last_step(prompt)
    with gdn.patch_transformers(layer), torch.enable_grad():
        got = last_step(prompt.clone().requires_grad_())
        assert_close(got.detach(), want, 1e-4)
        with pytest.raises(RuntimeError, match="no gradients"):
            got.sum().backward()


def test_a_compiled_layer_raises_only_in_the_backward_pass():
    layer, hidden = frozen_layer().requires_grad_(), torch.randn(1, 3, HIDDEN)
    want = layer(hidden)
    with gdn.patch_transformers(layer), torch.enable_grad():
        got = torch.compile(layer, backend="aot_eager", fullgraph=True)(hidden)
        assert_close(got.detach(), want, 1e-4)
        with pytest.raises(RuntimeError, match="no gradients"):
            got.sum().backward()


def test_forward_mode_raises():
    layer, hidden, ad = frozen_layer(), torch.randn(1, 3, HIDDEN), torch.autograd.forward_ad
    patch = gdn.patch_transformers(layer)
    with patch, ad.dual_level(), pytest.raises(RuntimeError, match="no gradients"):
        layer(ad.make_dual(hidden, hidden))
