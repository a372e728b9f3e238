import json

import numpy as np
import pytest

from jaxgdn._bench import timing
from jaxgdn._cli import reference
from jaxgdn._cli.main import main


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


def test_bench_writes_json(tmp_path, monkeypatch):
    measure = timing.memory_limits
    monkeypatch.setattr(timing, "memory_limits", lambda size: measure(2**20))
    file = tmp_path / "results.json"
    assert main(["bench", "moe", "--max-batch", "1", "--json", str(file)]) == 0
    report = json.loads(file.read_text())
    assert report["memory_limit_gbps"]["read"] > 0 and "jax" in report["versions"]
    assert "jaxgdn xla" in {row["subject"] for row in report["rows"]}
    assert all(row["us"] > 0 and "share" in row for row in report["rows"])


@pytest.mark.parametrize(
    "arguments", [["bench", "attention"], ["bench", "--peer", "vllm=."], ["demo", "--layers", "0"]]
)
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert arguments[-1] in capsys.readouterr().err
