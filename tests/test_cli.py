import json
import sys

import jax
import numpy as np
import pytest
from helpers import needs_mosaic

from jaxgdn._bench import timing, workloads
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import HIDDEN, SUITES, Case
from jaxgdn._cli import bench, reference
from jaxgdn._cli.main import main
from jaxgdn._core import packages
from pallas_kernels.spec import Device


@pytest.mark.portability
def test_info_explains_every_operation(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("replay_decode", "prefill", "route", "because"))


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
    jobs = bench._torch_jobs(SUITES["decode"], Device("H100", (9, 0)))
    assert "jaxgdn triton" in {job.label for job in jobs}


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


@pytest.mark.parametrize(
    "arguments", [["bench", "attention"], ["bench", "--peer", "vllm=."], ["demo", "--layers", "0"]]
)
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert arguments[-1] in capsys.readouterr().err
