"""The example in examples/ generates the tokens that transformers does."""

import json
import os
import shutil
import socket
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import loading
import safetensors.numpy
import serve
import small_qwen
from scheduler import Server

import jaxgdn


def words(seed, count):
    return np.random.default_rng(seed).integers(small_qwen.WORDS, size=count).tolist()


SYSTEM, DOCUMENT = words(0, 17), words(1, 19)
#: Nested prefixes, a repeat, a prompt that is another's prefix, and lengths from one token up.
PROMPTS = [
    SYSTEM + DOCUMENT + [1, 5, 9],
    [7],
    [*SYSTEM, 95, *words(2, 6)],
    words(3, 45),
    SYSTEM + DOCUMENT + [2],
    words(4, 2),
    words(3, 45),
    SYSTEM + DOCUMENT,
]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return folder, small_qwen.save(folder)


@pytest.fixture(scope="module")
def server(dense):
    model = loading.load(dense[0], jax.devices("cpu")[:1], "float32")
    return Server(model, batch=4, length=65, chunk=40, prefixes=2, backend="xla")


def generate(server, prompts, new_tokens, stop=()):
    outputs = [[] for _ in prompts]
    for new in server.stream(prompts, new_tokens, stop):
        for index, token in new:
            outputs[index].append(token)
    return outputs


def assert_greedy(model, prompts, outputs, count, margin=1e-4):
    assert [len(tokens) for tokens in outputs] == [count] * len(prompts)
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert small_qwen.regrets(model, prompt, tokens).max() <= margin
    assert len({token for tokens in outputs for token in tokens}) > count / 2


def test_the_tokens_are_those_of_transformers(dense, server):
    before = server.reused
    outputs = generate(server, PROMPTS, 20)  # The ring of 16 fills.
    assert_greedy(dense[1], PROMPTS, outputs, 20)
    assert server.reused - before >= 17 + 2 * 35 + 44
    assert generate(server, PROMPTS, 1) == [tokens[:1] for tokens in outputs]

    stop = {outputs[0][0], outputs[1][4], outputs[3][18]}
    ends = [next((i + 1 for i, x in enumerate(tokens) if x in stop), 20) for tokens in outputs]
    want = [tokens[:end] for tokens, end in zip(outputs, ends, strict=True)]
    assert generate(server, PROMPTS, 20, stop) == want


def test_8_bit_states_give_nearly_the_same_logits(dense, server):
    options = {"batch": 4, "length": 65, "chunk": 40, "prefixes": 2, "backend": "xla"}
    compressed = Server(server.model, **options, checkpoint_dtype="int8")
    assert_greedy(dense[1], PROMPTS, generate(compressed, PROMPTS, 20), 20, margin=0.05)
    assert compressed.reused and compressed.states[0].recurrent.pool.dtype == np.int8


def test_a_step_updates_the_states_in_place(server):
    size = sum(x.nbytes for x in jax.tree.leaves(server.allocate(server.model.weights)))
    for program in (server.decode, server.mixed, server.copy):
        assert program.memory_analysis().alias_size_in_bytes >= size


@pytest.mark.portability
def test_experts_on_more_devices_than_key_heads(tmp_path):
    reference = small_qwen.save(tmp_path, moe=True, saving={"max_shard_size": "40KB"})
    model = loading.load(tmp_path, jax.devices("cpu")[:4], "float32")
    server = Server(model, batch=3, length=50, chunk=24, prefixes=1, backend="xla")
    assert_greedy(reference, PROMPTS, generate(server, PROMPTS, 5), 5)
    assert server.reused


def test_a_release_with_vision_and_fused_experts_loads(tmp_path):
    reference, devices = small_qwen.save(tmp_path, moe=True), jax.devices("cpu")[:1]
    want = loading.load(tmp_path, devices).weights
    tensors = {
        key.replace("model.", "model.language_model.", 1): x.numpy()
        for key, x in reference.state_dict().items()
    }
    others = dict.fromkeys(["mtp.norm.weight", "model.visual.norm.weight"], np.ones(3, "f"))
    safetensors.numpy.save_file(tensors | others, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_5_moe", "text_config": reference.config.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert jax.tree.all(jax.tree.map(np.array_equal, loading.load(tmp_path, devices).weights, want))


def test_sampling_follows_the_distribution(dense, server):
    options = {"batch": 4, "length": 2, "chunk": 4, "temperature": 1.5, "backend": "xla"}
    no_layers = server.model._replace(weights=server.model.weights | {"blocks": []})
    drawn, text = generate(Server(no_layers, **options), [[7]] * 400, 1), dense[1].model
    want = (dense[1].lm_head(text.norm(text.embed_tokens.weight[7])) / 1.5).softmax(0).numpy()
    assert (
        np.abs(np.bincount(np.ravel(drawn), minlength=96) / 400 - want).max()
        < 0.05
        < want.max()
        < 0.9
    )


def test_the_command_across_two_processes(dense, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    texts = [" ".join(f"w{x}" for x in prompt) for prompt in PROMPTS[:5]]
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(texts[1:]), "utf-8-sig")
    command = [
        sys.executable,
        serve.__file__,
        dense[0],
        texts[0],
        "--file",
        tmp_path / "prompts.txt",
    ]
    command += ["--new-tokens", "4", "--batch", "2", "--chunk", "32", "--dtype", "float32"]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "PYTHONPATH": os.path.dirname(os.path.dirname(jaxgdn.__file__)),
    }
    options = {"env": environment, "text": True, "stdout": -1, "stderr": -1}
    runs = [subprocess.Popen([*command, "--distributed", address, "2", x], **options) for x in "01"]
    try:
        (out, log), (other, _) = [run.communicate(timeout=300) for run in runs]
    finally:
        for run in runs:
            run.kill()
    assert [run.returncode for run in runs] == [0, 0], log
    assert "20 tokens in" in log and "tokens a second" in log and "{" not in other
    answers = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    assert [answer["prompt"] for answer in answers] == texts
    outputs = [[int(word[1:]) for word in answer["text"].split()] for answer in answers]
    assert_greedy(dense[1], [[1, *prompt, 2] for prompt in PROMPTS[:5]], outputs, 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("moe", "attention"), [(False, "auto"), (True, "xla")])
def test_the_kernels_at_the_real_head_sizes(moe, attention, tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    reference = small_qwen.save(tmp_path, moe=moe, hidden_size=256, **sizes)
    with warnings.catch_warnings(action="error", category=jaxgdn.FallbackWarning):
        model = loading.load(tmp_path, jax.devices()[:1])
        options = {"backend": "mosaic", "attention": attention}
        server = Server(model, batch=4, length=32768, chunk=40, prefixes=2, **options)
    outputs = generate(server, PROMPTS, 20)
    regrets = [small_qwen.regrets(reference, *pair) for pair in zip(PROMPTS, outputs, strict=True)]
    # In bfloat16 a near tie between two tokens, or two experts, can go either way.
    assert np.mean(np.array(regrets) == 0) > 0.85 and np.mean(regrets) < (0.05 if moe else 0.02)
    assert ("cudnn$fmha" in server.decode.as_text()) == (attention == "auto")
    assert server.decode.memory_analysis().temp_size_in_bytes < server.states[1][0].nbytes / 2


@pytest.mark.parametrize(
    ("prompts", "new_tokens", "message"),
    [
        ([[1], []], 1, "prompt 1 has 0 tokens"),
        ([[1] * 60], 6, "prompt 0 has 60 tokens, not 1 to 59"),
        ([[96]], 1, "prompt 0 has a token outside"),
        ([[1]], 0, "`new_tokens`"),
    ],
)
def test_a_bad_request_is_named(server, prompts, new_tokens, message):
    with pytest.raises(ValueError, match=message):
        generate(server, prompts, new_tokens)


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        ([], {}, "there are no prompts"),
        (["w1", "--file", "absent.txt"], {}, "absent.txt"),
        (["w1", "--devices", "9"], {}, "--devices must be from 1 to"),
        (["w1", "--attention", "cudnn", "--dtype", "float32"], {}, "needs 16-bit weights"),
        (["w1"], {"config.json": None}, "has no config.json"),
        (["w1"], {"config.json": "{"}, "config.json"),
        (["w1"], {"config.json": '{"model_type": "gpt2"}'}, "`model_type` = 'gpt2'"),
        (["w1"], {"config.json": {"attention_bias": True}}, "`attention_bias`"),
        (["w1"], {"config.json": {"quantization_config": {}}}, "`quantization_config`"),
        (["w1"], {"config.json": {"intermediate_size": 8}}, "gate_proj.weight` in"),
        (["w1"], {"config.json": {"tie_word_embeddings": False}}, "no tensor `lm_head.weight`"),
        (["w1"], {"model.safetensors": None}, "model.safetensors"),
        (["w1"], {"model.safetensors": "version 1"}, "model.safetensors is not a safetensors"),
        (["w1"], {"tokenizer.json": None}, "has no tokenizer.json"),
        (["w1"], {"tokenizer.json": "{"}, "the tokenizer's files in"),
    ],
)
def test_the_command_names_what_is_wrong(dense, tmp_path, arguments, damage, message):
    folder = shutil.copytree(dense[0], tmp_path / "model")
    for name, content in damage.items():
        if isinstance(content, dict):
            content = json.dumps(json.loads((folder / name).read_text()) | content)
        (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(SystemExit, match=message):
        serve.main([str(folder), "--devices", "1", *arguments])


def test_a_name_goes_to_the_hub_and_a_folder_does_not(dense, monkeypatch):
    def download(name, allow_patterns):
        if name != "some/model":
            raise OSError("404")
        return str(dense[0])

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert serve.find("some/model") == serve.find(str(dense[0])) == dense[0]
    with pytest.raises(SystemExit, match="other/model is not a folder, and the Hub did not"):
        serve.main(["other/model", "w1"])


def test_heads_that_do_not_divide_are_named(dense):
    with pytest.raises(ValueError, match="cannot be divided among 3 devices"):
        loading.load(dense[0], jax.devices("cpu")[:3])
