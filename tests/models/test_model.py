"""A whole `Model` has transformers' logits and gradients, and each loads the other's folders."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import hub_models
import small_qwen
import torch
import transformers
from hub_models import edit_config, read_tensors, write_tensors

import jaxgdn
from jaxgdn._models import saving

TWO = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CHANGES = {
    "qwen3_next": {"mlp_only_layers": [0], "num_experts": 4, "norm_topk_prob": False},
    "qwen3_5": {"rope_parameters": YARN, "tie_word_embeddings": True, "num_key_value_heads": 1},
    "olmo_hybrid": {},
}


def loaded_by_transformers(folder):
    options = {"output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values())
    return model


def assert_same(model, other):
    assert jax.tree.all(jax.tree.map(np.array_equal, model._weights, other._weights))


@pytest.mark.parametrize(
    ("family", "mesh"), [("qwen3_next", None), ("qwen3_5", (2, 2)), ("olmo_hybrid", (2,))]
)
def test_logits_and_gradients_of_packed_documents(family, mesh, tmp_path, monkeypatch):
    """The gradients are a `Model` too, so they reach transformers by being saved."""
    reference = hub_models.build(family, **TWO | CHANGES[family])
    reference.save_pretrained(tmp_path)
    mesh = mesh and jax.make_mesh(mesh, ("rows", "heads")[-len(mesh) :], devices=jax.devices("cpu"))
    model, rng = jaxgdn.Model.load(tmp_path, mesh=mesh), np.random.default_rng(0)
    tokens, d_logits = rng.integers(1, 50, (2, 12)), rng.normal(size=(2, 12, 50)).astype("f")
    segment_ids = np.array([[1] * 5 + [2] * 7, [1] * 9 + [0] * 3])
    d_logits[segment_ids == 0] = 0

    @jax.jit
    def run(model):
        def loss(model):
            return jnp.sum((logits := model(tokens, segment_ids)) * d_logits), logits

        return jax.grad(loss, has_aux=True)(model)

    with jax.set_mesh(mesh):
        gradients, logits = run(model)
    for own in (0, slice(5)), (0, slice(5, 12)), (1, slice(9)):
        want = reference(torch.tensor(tokens[own])[None]).logits[0]
        np.testing.assert_allclose(np.asarray(logits)[own], want.detach(), atol=2e-4)
        want.backward(torch.tensor(d_logits[own]))
    monkeypatch.setattr(saving, "FILE_BYTES", 20_000)
    gradients.save(tmp_path)
    got = dict(loaded_by_transformers(tmp_path).named_parameters())
    for name, weight in reference.named_parameters():
        assert (got[name] - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


def test_a_random_model_with_an_mtp_head_comes_back_whole(tmp_path):
    config = small_qwen.SIZES | small_qwen.EXPERTS | {"mtp_num_hidden_layers": 1, "eos_token_id": 4}
    model = jaxgdn.Model.random(jax.random.key(0), "qwen3_5_moe", **config)
    model.save(tmp_path)
    assert_same(again := jaxgdn.Model.load(tmp_path), model)
    assert again.mtp and again.generation_config == {"eos_token_id": 4}
    head = loaded_by_transformers(tmp_path).lm_head.weight.detach()
    np.testing.assert_array_equal(head.float(), model.lm_head.astype("f"))
    with pytest.raises(TypeError, match="`hiden_size` is no key"):
        jaxgdn.Model.random(jax.random.key(0), hiden_size=8)


@pytest.mark.parametrize("root", ["model.language_model.", "language_model.model."])
def test_a_release_with_vision_and_fused_experts_in_a_named_file(root, tmp_path):
    reference = small_qwen.save(tmp_path, moe=True)
    want = jaxgdn.Model.load(tmp_path)
    tensors = {key.replace("model.", root, 1): x for key, x in reference.state_dict().items()}
    write_tensors(
        tmp_path, tensors | {"model.visual.norm.weight": torch.ones(3)}, "tuned.safetensors"
    )
    write_tensors(tmp_path, {key: 0 * x for key, x in read_tensors(tmp_path).items()})
    config = {"model_type": "qwen3_5_moe", "text_config": reference.config.to_dict()}
    config |= {"transformers_weights": "tuned.safetensors", "eos_token_id": [5, 6]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(model := jaxgdn.Model.load(tmp_path), want)
    assert model.generation_config["eos_token_id"] == [5, 6]
    with pytest.raises(FileExistsError, match="another type"):
        model.save(tmp_path)


def test_tied_weights_under_either_name_and_in_fp8(tmp_path):
    small_qwen.save(tmp_path)
    want, tensors = jaxgdn.Model.load(tmp_path), read_tensors(tmp_path)
    index = dict.fromkeys([*tensors, "lm_head.weight"], "model.safetensors")
    (tmp_path / "named.index.json").write_text(json.dumps({"weight_map": index}))
    edit_config(tmp_path, transformers_weights="named.index.json")
    assert_same(jaxgdn.Model.load(tmp_path), want)
    edit_config(tmp_path, transformers_weights=...)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write_tensors(tmp_path, tensors)
    assert_same(jaxgdn.Model.load(tmp_path), want)

    name = "model.layers.1.mlp.up_proj.weight"
    narrow = (8 * tensors[name]).to(torch.float8_e4m3fn)
    write_tensors(tmp_path, tensors | {name: narrow, f"{name}_scale_inv": torch.tensor([[0.125]])})
    got = jaxgdn.Model.load(tmp_path).layers[1].mlp.up_proj
    np.testing.assert_array_equal(got, narrow.float().T / 8)
    write_tensors(tmp_path, tensors | {name.replace("weight", "bias"): torch.ones(48)})
    with pytest.raises(ValueError, match=r"up_proj\.bias`, which its config does not explain"):
        jaxgdn.Model.load(tmp_path)


def test_a_name_goes_to_the_hub_and_a_mesh_must_divide_the_heads(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        if name != "some/model":
            raise OSError("404")
        return str(tmp_path)

    small_qwen.save(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(OSError, match="other/model is not a folder, and the Hub did not"):
        jaxgdn.Model.load("other/model")
    with pytest.raises(ValueError, match="cannot be divided among 3 devices"):
        jaxgdn.Model.load("some/model", mesh=jax.sharding.Mesh(jax.devices("cpu")[:3], "h"))
