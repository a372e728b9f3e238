"""`generate` and its command give the tokens that transformers does."""

import dataclasses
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

import small_qwen
import torch
import transformers

import jaxgdn
from jaxgdn._cli import text
from jaxgdn._cli.main import main
from jaxgdn._generation import runner, sampling
from jaxgdn._generation.job import Job, Options
from jaxgdn._generation.settings import Sampling
from jaxgdn._generation.step import Step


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
def model(dense):
    """With a head of its own, so that a test can spoil an embedding alone."""
    tied = jaxgdn.Model.load(dense[0])
    return dataclasses.replace(tied, lm_head=tied.embed_tokens)


def generate(model, prompts=PROMPTS, count=20, **options):
    """With these sizes, most calls share their programs."""
    options = {"batch": 4, "chunk": 40, "prefixes": 2} | options
    return jaxgdn.generate(model, prompts, max_new_tokens=count, logprobs=True, **options)


def assert_greedy(model, prompts, outputs, count, margin=1e-4):
    assert [len(tokens) for tokens in outputs] == [count] * len(prompts)
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert small_qwen.regrets(model, prompt, tokens).max() <= margin
    assert len({token for tokens in outputs for token in tokens}) > count / 2


def test_the_tokens_and_their_probabilities_are_those_of_transformers(dense, model):
    streamed = [[] for _ in PROMPTS]
    outputs, logprobs = generate(model, stream=lambda i, token: streamed[i].append(token))
    assert_greedy(dense[1], PROMPTS, outputs, 20)  # The ring of 16 fills, and so does a page.
    logits = dense[1](torch.tensor([PROMPTS[3] + outputs[3]])).logits[0, 44:-1]
    np.testing.assert_allclose(logprobs[3], logits.log_softmax(1).max(1).values, atol=1e-4)
    assert streamed == outputs and generate(model, []) == ([], [])

    stop = {outputs[0][0], outputs[1][4], outputs[3][18]}
    ends = [next((i + 1 for i, x in enumerate(tokens) if x in stop), 20) for tokens in outputs]
    want = [tokens[:end] for tokens, end in zip(outputs, ends, strict=True)]
    assert generate(model, stop_tokens=stop)[0] == want
    options = {"tokenizer": text.read_tokenizer(dense[0])}
    options["stop_strings"] = f"{outputs[2][5]} w{outputs[2][6]}"
    assert generate(model, **options)[0][2] == outputs[2][:7]


def test_new_weights_compile_nothing_and_no_request_or_call_spoils_the_next(dense, model):
    want, compiled = generate(model)[0], runner._compiled.cache_info().misses
    token = next(x for x in PROMPTS[3] if sum(x in y for y in PROMPTS + want) == 2)
    changes = {"embed_tokens": model.embed_tokens.at[token].set(np.inf)}
    spoilt = generate(dataclasses.replace(model, **changes))[0]
    assert [x == y for x, y in zip(spoilt, want, strict=True)] == [token not in x for x in PROMPTS]
    with pytest.raises(ZeroDivisionError):
        generate(model, stream=lambda *_: 1 / 0)
    assert generate(model)[0] == want and runner._compiled.cache_info().misses == compiled


def test_a_later_process_need_not_trace_the_steps(model, monkeypatch):
    if not jax.config.jax_compilation_cache_dir:
        pytest.skip("JAX keeps no compiled programs here")
    want = generate(model)
    monkeypatch.setattr(runner, "_compiled", runner._compiled.__wrapped__)
    monkeypatch.setattr(Step, "forward", lambda *_: 1 / 0)
    assert generate(model) == want
    with pytest.raises(ZeroDivisionError):
        generate(model, temperature=1.0)


def test_8_bit_states_give_nearly_the_same_logits_with_drafts_from_the_history(dense, model):
    outputs, _ = generate(model, checkpoint_dtype="int8", drafts=2)
    assert_greedy(dense[1], PROMPTS, outputs, 20, margin=0.05)


def test_the_mtp_head_drafts_as_it_was_trained_and_changes_no_token():
    """With three words, drafts are often right."""
    config = small_qwen.SIZES | {"vocab_size": 3, "mtp_num_hidden_layers": 1}
    model = jaxgdn.Model.random(jax.random.key(1), dtype="float32", **config)
    prompts, settings = [[0, 1, 2, 2] * 9, [1]], Sampling(1.0, 2, None, 0.3, 1.2)

    def run(drafts):
        job = Job(
            model, prompts, settings, 5, Options(40, drafts, False, 1, 24, 0, None, "xla", "xla")
        )
        turns = []
        list(job.steps(lambda *_: turns.append(job.turns)))
        return job.tokens, np.bincount(turns)[1:]

    (want, _), (tokens, gains) = run(0), run(2)
    assert tokens == want and {*gains} == {1, 2, 3}
    whole = np.array(prompts[0] + tokens[0])
    guesses = np.asarray(model(whole[None], mtp=True)[1][0]).argmax(1)
    lengths = 36 + np.cumsum(gains)
    for length, gain in zip(lengths[lengths < 75], gains[1:], strict=False):
        assert (gain > 1) == (guesses[length - 2] == whole[length])


@pytest.mark.portability
def test_experts_on_more_devices_than_key_heads(tmp_path, monkeypatch):
    """Decode takes the way that it would take to the kernel for few tokens."""
    monkeypatch.setattr("jaxgdn._ops.moe.few_tokens.serves", lambda x, *_: len(x) <= 4)
    reference = small_qwen.save(tmp_path, moe=True, saving={"max_shard_size": "40KB"})
    model = jaxgdn.Model.load(tmp_path, mesh=jax.make_mesh((4,), "h", devices=jax.devices("cpu")))
    assert_greedy(reference, PROMPTS, generate(model, count=5, batch=3, backend="xla")[0], 5)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.8), (5, 0.9)])
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p):
    logits, count = 4 * np.random.default_rng(0).normal(size=1400).astype("f"), 2000
    settings, want = Sampling(0.9, top_k, top_p, 0, 1), torch.tensor(logits[None] / 0.9)
    want = transformers.TopKLogitsWarper(top_k or 1400)(None, want)
    want = transformers.TopPLogitsWarper(top_p)(None, want).softmax(1)[0].numpy()
    inputs = (
        sampling.Method.of(settings, 1400),
        jax.numpy.array(logits),
        settings,
        np.uint32([1, 2]),
    )
    drawn = jax.jit(jax.vmap(lambda i: sampling.sample(*inputs, i)))(np.arange(count))
    shares = np.bincount(drawn, minlength=1400) / count
    assert np.abs(shares - want).max() < 0.035 and want.max() < 0.9 and not shares[want == 0].any()


def test_penalties_count_what_comes_before_each_position():
    logits, history = np.float32([[[4, -4, 4, 4]] * 2]), np.array([[1, 0, 2, 3]])
    inputs = Sampling(1, 0, 1, 0.5, 2), history, np.array([1]), np.array([[1, 2]])
    want = [[[1.5, -8, 4, 4], [1.5, -8, 1.5, 4]]]
    np.testing.assert_array_equal(jax.jit(sampling.penalized)(logits, *inputs), want)


@pytest.mark.parametrize(
    ("config", "given", "want"),
    [
        ({"temperature": 0.6, "num_beams": 1}, {}, (0, 0, 1)),
        ({"do_sample": True}, {}, (1, 50, 1)),
        ({"do_sample": True, "top_k": 20, "top_p": 0.8}, {"temperature": 2}, (2, 20, 0.8)),
        ({}, {"top_p": 0.5}, (1, 0, 0.5)),
    ],
)
def test_defaults_come_from_the_generation_config(config, given, want):
    assert Sampling.of(config, Sampling(*map(given.get, Sampling._fields)))[:3] == want
    with pytest.raises(ValueError, match=r"generation_config\.json has `min_p`"):
        Sampling.of(config | {"min_p": 0.1}, Sampling(*[None] * 5))


def test_memory_follows_the_tokens(model, monkeypatch):
    monkeypatch.setattr("jaxgdn._generation.job.Runner", lambda placed, step: step.shape)
    prompts, options = [[1] * 32000, *[[2, 3]] * 255], Options(9, 0, 0, 256, 512, 4, None, "", "")
    shape = Job(model, prompts, Sampling(*[None] * 5), 0, options).runner
    assert shape.batch == 256 and 756 <= shape.pages <= 1024
    monkeypatch.setattr(runner, "memory_of", lambda device: 63e6)
    assert 501 <= Job(model, prompts, Sampling(*[None] * 5), 0, options).runner.pages < 756
    monkeypatch.setattr(runner, "memory_of", lambda device: 55e6)
    with pytest.raises(ValueError, match="no room for 256 sequences"):
        Job(model, prompts, Sampling(*[None] * 5), 0, options)


def test_the_command_honours_a_template_beside_the_tokenizer(dense, tmp_path, capsys):
    folder = shutil.copytree(dense[0], tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    template = (
        "{% for x in messages %}{{ x.content }} {% endfor %}w{{ 3 if enable_thinking else 4 }}"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    options = ["--system", "w9", "--no-thinking", "--stream", "--logprobs", "--new-tokens", "6"]
    main(["generate", str(folder), *options, "w7", "--devices", "1", "--dtype", "float32"])
    *pieces, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert "".join(x["piece"] for x in pieces) == last["text"] and len(last["logprobs"]) == 6
    assert small_qwen.regrets(dense[1], [9, 7, 4], last["tokens"]).max() < 1e-4


def test_the_command_across_two_processes(dense, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    texts = ["\N{EM SPACE}".join(f"w{x}" for x in prompt) for prompt in PROMPTS[:5]]
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(texts[1:]), "utf-8-sig")
    command = [sys.executable, "-m", "jaxgdn", "generate", dense[0], texts[0]]
    command += ["--file", tmp_path / "prompts.txt"]
    command += ["--new-tokens", "4", "--batch", "2", "--chunk", "32", "--dtype", "float32"]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PYTHONIOENCODING": "ascii",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "PYTHONPATH": os.path.dirname(os.path.dirname(jaxgdn.__file__)),
    }
    options = {"env": environment, "encoding": "utf-8", "stdout": -1, "stderr": -1}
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
@pytest.mark.parametrize(("moe", "drafts"), [(False, 3), (True, 0)])
def test_the_kernels_at_the_real_head_sizes(moe, drafts, tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64} if moe else {}
    reference = small_qwen.save(tmp_path, moe=moe, hidden_size=256, vocab_size=300, **sizes)
    with warnings.catch_warnings(action="error", category=jaxgdn.FallbackWarning):
        outputs, _ = generate(jaxgdn.Model.load(tmp_path, "bfloat16"), drafts=drafts)
    regrets = [small_qwen.regrets(reference, *pair) for pair in zip(PROMPTS, outputs, strict=True)]
    # In bfloat16 a near tie between two tokens, or two experts, can go either way.
    assert np.mean(np.array(regrets) == 0) > 0.85 and np.mean(regrets) < (0.05 if moe else 0.02)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, r"prompts\[1\]` is empty"),
        ([[1] * 32760], {}, "max_position_embeddings"),
        ([[96]], {}, "has a token outside"),
        (["text"], {}, "must be a sequence of token ids"),
        ([[1]], {"count": 0}, "`max_new_tokens`"),
        ([[1]], {"top_p": 0}, "`top_p`"),
        ([[1]], {"drafts": 16}, "`drafts`"),
        ([[1]], {"seed": [1, 2]}, "`seed`"),
        ([[1]], {"stop_strings": "x"}, "need a `tokenizer`"),
    ],
)
def test_a_bad_request_is_named(model, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(model, prompts, **options)


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        ([], {}, "there are no prompts"),
        ([""], {}, "prompt 1 is empty"),
        (["w1", "--file", "absent.txt"], {}, "absent.txt"),
        (["--file", "prompts.txt"], {"prompts.txt": "w\x001\x00"}, "UTF-16"),
        (["w1", "--devices", "9"], {}, "--devices must be from 1 to"),
        (["w1", "--thinking"], {}, "no switch for --thinking"),
        (["w1", "--new-tokens", "3000000000"], {}, "max_position_embeddings"),
        (["w1"], {"config.json": {"head_dim": 16.0}}, "config.json: `head_dim`"),
        (["w1"], {"config.json": None}, "has no config.json"),
        (["w1"], {"config.json": "{"}, "config.json"),
        (["w1"], {"config.json": '{"model_type": "gpt2"}'}, "'gpt2'.*patch_transformers"),
        (["w1"], {"config.json": {"attention_bias": True}}, "`attention_bias`"),
        (["w1"], {"config.json": {"intermediate_size": 8}}, "gate_proj.weight` must"),
        (["w1"], {"config.json": {"tie_word_embeddings": False}}, "`lm_head.weight` is missing"),
        (["w1"], {"model.safetensors": None}, "no .safetensors file"),
        (["w1"], {"model.safetensors": "version 1"}, "model.safetensors is not a valid"),
        (["w1"], {"tokenizer.json": None}, "has no tokenizer.json"),
        (["w1"], {"tokenizer.json": "{"}, "the tokenizer's files in"),
    ],
)
def test_the_command_names_what_is_wrong(dense, tmp_path, arguments, damage, message, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(dense[0], tmp_path / "model"))
    for name, content in damage.items():
        if isinstance(content, dict):
            content = json.dumps(json.loads((folder / name).read_text()) | content)
        (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(SystemExit, match=message):
        main(["generate", str(folder), "--devices", "1", *arguments])
