import collections
import importlib
import json
import sys

import jax
import numpy as np
import pytest
from helpers import needs_mosaic
from oracle import f64

import jaxgdn
from jaxgdn._bench import cases, peers, plan, runner, timing, workloads
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import HIDDEN, SUITES, Case
from jaxgdn._cli import bench, info, reference, trials
from jaxgdn._cli.main import main
from jaxgdn._core import packages
from jaxgdn._core.operation import OPERATIONS
from jaxgdn_plugins import Engine
from pallas_kernels.spec import Device


@pytest.mark.portability
def test_info_explains_every_operation(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("replay_decode", "prefill", "route", "because"))


@needs_mosaic
def test_info_says_what_the_plug_ins_would_take_over(capsys, monkeypatch):
    def lines(releases):
        monkeypatch.setattr(Engine, "installed", lambda engine: releases.get(engine.name))
        assert main(["info"]) == 0
        return capsys.readouterr().out.splitlines()[-3:]

    monkeypatch.delenv("JAXGDN_PLUGIN", raising=False)
    monkeypatch.setattr(info, "device_of", lambda: Device("T4", (7, 5)))
    switch, sglang, vllm = lines({"SGLang": "1.0.1"})
    assert switch == "The plug-ins are off; JAXGDN_PLUGIN=1 turns them on."
    assert (
        "would keep its own kernels, because the Mosaic kernels need an NVIDIA GPU from" in sglang
    )
    assert vllm == "vLLM is not installed."

    monkeypatch.setenv("JAXGDN_PLUGIN", "1")
    monkeypatch.setattr(info, "device_of", lambda: Device("A100", (8, 0)))
    monkeypatch.setattr(info.plugin, "obstacle", lambda: None)
    switch, sglang, vllm = lines({"SGLang": "0.5.19", "vLLM": "0.99.0"})
    assert switch == "The plug-ins are on."
    assert sglang.startswith("SGLang 0.5.19 would hand over") and "verify with its commit" in sglang
    assert vllm.startswith("vLLM 0.99.0 is not a tested release") and "if they agree" in vllm


def test_check_covers_every_kernel_and_passes(capsys):
    assert main(["check"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| ok |" in line]
    checked = {name for row in rows for name in row[0].removeprefix("| ").split(", ")}
    internal = "write_states", "chunk_gated_delta_rule", "gated_delta_rule_step", "conv"
    internal += "prepare_heads", "paged_attention", "grouped_product", "mix_experts", "likeliest"
    internal += tuple(name for name in OPERATIONS if name.endswith("_backward"))
    with_kernels = {name for name, x in OPERATIONS.items() if x.has_kernels}
    assert with_kernels & {*jaxgdn.__all__, *internal} == checked


@pytest.mark.gpu
def test_check_runs_the_kernels(capsys):
    assert main(["check"]) == 0
    assert capsys.readouterr().out.count("| mosaic") == len(trials.TRIALS)


def test_check_reports_every_failure(capsys, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("an illegal\ninstruction")

    runs = broken, lambda *_, **__: [(np.nan, 1.0), (1.0, 1.0)], lambda *_, **__: [(1.1, 1.0)]
    cases = [trials.Trial("decode", "", run) for run in runs]
    monkeypatch.setattr(trials, "TRIALS", [*cases, trials.TRIALS[0]])
    assert main(["check"]) == 1
    text = capsys.readouterr().out
    assert "| FAILED with RuntimeError: an illegal instruction |" in text and "3 of 4" in text
    assert text.count("| MISMATCH |") == 2 and text.count("| ok |") == 1


def test_demo_passes_and_can_fail(capsys, monkeypatch):
    assert main(["demo", "--requests", "4", "--layers", "1"]) == 0
    assert "verify and commit" in capsys.readouterr().out
    monkeypatch.setattr(reference, "run_sequence", lambda layers, x: np.ones_like(x))
    assert main(["demo", "--requests", "1", "--layers", "1"]) == 1
    assert "FAILED" in capsys.readouterr().out


@needs_mosaic
def test_bench_times_triton_from_torch_without_jax_triton(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(packages, "import_failure", {"jax_triton": "jax_triton, which fails"}.get)
    tasks = plan.from_torch(SUITES["decode"], Device("H100", (9, 0)))
    assert "jaxgdn triton" in {task.label for task in tasks}


def test_bench_selects_by_variant_and_subject():
    tasks = [*plan.of_peer(SUITES["prefill"], "cudnn-1"), *plan.of_peer(SUITES["conv"], "sglang")]

    def chosen(text):
        takes = bench.Selection.parse(text).takes
        return {(task.label, task.case.variant) for task in tasks if takes(task)}

    assert chosen("conv") == {("sglang", "")}
    assert chosen("prefill:-") == {("cudnn-1 prepared", "")}
    assert chosen("prefill:kda-h*:cudnn-1") == {("cudnn-1", "kda-h4"), ("cudnn-1", "kda-h96")}


def test_each_task_is_timed_by_one_job():
    tasks = list(plan.of_peer(SUITES["prefill"], "fla"))
    jobs = list(plan.jobs(tasks))
    timed = [task for job in jobs for task in job.tasks]
    assert sorted(timed, key=tasks.index) == tasks


def test_a_missing_peer_says_why(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(peers.LIBRARIES, "fla", peers.LIBRARIES["fla"]._replace(modules=["broken"]))
    with pytest.raises(peers.NotInstalled, match="it has no `chunk_kda`"):
        peers.finder("fla")("chunk_kda")
    (tmp_path / "broken.py").write_text("import its_compiler")
    importlib.invalidate_caches()
    with pytest.raises(peers.NotInstalled, match="No module named 'its_compiler'"):
        peers.finder("fla")("chunk_kda")


def test_a_job_that_dies_or_fails_costs_only_its_own_rows(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "flash_kda.py").write_text("import os; os._exit(1)")
    moe, prompt = Case("moe", 1, "int32"), Case("prefill", 1, variant="kda", length=8192)
    dying = plan.Task("flashkda", "dies", "kernel", prompt)
    ours = [plan.Task(name, name, "call", moe) for name in ("no-backend", "xla")]
    jobs = [runner.Job((dying, dying), (str(tmp_path),)), *[runner.Job(tuple(ours))] * 2]
    rows = [(row["subject"], row.get("error", "")) for row in runner.run(jobs, 3)]
    assert rows.count(("dies", "its process died or hung")) == rows.count(("xla", "")) == 2
    assert sum(name == "no-backend" and name in error for name, error in rows) == 2


def test_the_gates_of_the_prefill_cases():
    def mean_decay(variant):
        case = Case("prefill", 1, variant=variant)
        _, a, _, A_log, dt_bias = map(f64, Arrays(torch=False).tokens(case, 8))
        x = np.exp(A_log)[:, None] * (a + dt_bias)
        return np.mean(case.lower_bound / (1 + np.exp(-x)))

    assert mean_decay("kda-strong") == pytest.approx(-2.5, rel=0.02)
    assert mean_decay("kda") / mean_decay("kda-weak") == pytest.approx(1000, rel=0.2)
    assert Case("prefill", 1, variant="kda-softplus").lower_bound is None


def test_the_save_cases_write_more_slots():
    def changed(variant):
        case = Case("prefill", 1, variant=variant, length=70)
        work = workloads.prefill(case, Arrays(torch=False), "xla")
        _, pool = jax.jit(work.step)(work.state, work.inputs, work.slots[0])
        return (pool != work.state).any(axis=(1, 2, 3)).sum()

    assert (changed("tp8"), changed("tp8-save")) == (1, 2)


@pytest.mark.parametrize("variant", ["tp8-packed", "kda-h4-raw"])
def test_training_finds_every_gradient_and_counts_their_bytes(variant):
    case = Case("training", 2, variant=variant, length=2)
    work = workloads.training(case, Arrays(torch=False), "xla")
    (out, [found]), _ = jax.jit(work.step)(work.state, work.inputs, None)
    assert found.keys() == work.inputs[0].keys() and all(f64(x).any() for x in found.values())
    assert case.bytes == 3 * sum(x.nbytes for x in found.values() if x.ndim > 2) + 2 * out.nbytes
    assert timing.temporary_bytes(work, is_torch=False) > 0


def test_training_has_peers_in_both_libraries():
    tasks = [x for name in bench.PEERS for x in plan.of_peer(SUITES["training"], name)]
    found = collections.Counter((x.label, x.timer) for x in tasks)
    assert found == {("fla", "kernel"): 4, ("flashqla", "kernel"): 2, ("jla", "call"): 4}


def test_bench_writes_json(tmp_path, monkeypatch):
    measure = timing.memory_limits
    monkeypatch.setattr(timing, "memory_limits", lambda size: measure(2**20))
    file = tmp_path / "results.json"
    assert main(["bench", "moe", "--max-batch", "1", "--json", str(file)]) == 0
    report = json.loads(file.read_text())
    assert report["memory_limit_gbps"]["read"] > 0 and "jax" in report["versions"]
    assert "jaxgdn xla" in {row["subject"] for row in report["rows"]}
    assert all(row["us"] > 0 and "share" in row for row in report["rows"])


def test_bench_writes_json_when_no_case_fits(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "memory_limits", lambda size: {"read": 1.0, "update": 1.0})
    file = tmp_path / "results.json"
    suite = "prefill" if jax.default_backend() == "cpu" else "verify"  # Its least batch is 8.
    assert main(["bench", suite, "--max-batch", "1", "--json", str(file)]) == 0
    assert json.loads(file.read_text())["rows"] == []
    assert "No case was timed" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["", "missing/results.json", "file/results.json"])
def test_bench_refuses_an_unwritable_json_before_timing(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "memory_limits", lambda size: pytest.fail("the timing began"))
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "moe", "--json", str(tmp_path / name)])
    assert f"cannot write '{tmp_path / name}'" in capsys.readouterr().err


def test_bench_keeps_earlier_results_until_it_has_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "memory_limits", lambda size: sys.exit("interrupted"))
    file = tmp_path / "results.json"
    file.write_text("earlier")
    with pytest.raises(SystemExit, match="interrupted"):
        main(["bench", "moe", "--json", str(file)])
    assert file.read_text() == "earlier"


def test_the_projected_step_reads_its_projection_and_counts_its_weights(monkeypatch):
    monkeypatch.setattr(Case, "layers", 1)
    case = Case("projected", 1)
    work = workloads.projected(case, Arrays(torch=False), "xla")
    [(slots, w_in, w_out)], step = work.slots, jax.jit(work.step)
    assert case.bytes == w_in.nbytes + w_out.nbytes + 2 * case.state_bytes
    out, _ = step(work.state, work.inputs, (slots, w_in, w_out))
    assert out.shape == (1, HIDDEN) and np.isfinite(out).all() and out.any()
    assert not step(work.state, work.inputs, (slots, 0 * w_in, w_out))[0].any()


def test_the_model_runs_every_layer_and_counts_the_bytes_of_one(monkeypatch):
    monkeypatch.setattr(Case, "layers", 2)
    for module in (cases, workloads):
        monkeypatch.setattr(module, "MODEL_HIDDEN", 8)
    case = Case("model", 1)
    work = workloads.model(case, Arrays(torch=False), "xla")
    _, states = jax.jit(work.step)(work.state, work.inputs, *work.slots)
    assert work.depth == len(states) == 2 and all(x.recurrent.any() for x in states)
    weights = sum(x.nbytes for name, x in vars(work.inputs[1][0]).items() if name.endswith("proj"))
    assert case.bytes == weights + 2 * states[0].recurrent.nbytes


@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", "attention"],
        ["bench", "prefill:mamba"],
        ["bench", "--peer", "vllm=."],
        ["demo", "--layers", "0"],
    ],
)
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert arguments[-1] in capsys.readouterr().err
