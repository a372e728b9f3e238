"""Runs an engine's benchmark with the plug-in off and on, through the tests' harness."""

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jaxgdn._bench import runner
from jaxgdn._bench.runner import Job, Row
from jaxgdn._bench.timing import Turn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
engines = importlib.import_module("engines")

#: The pools of this many processes fit on an 80 GB GPU.
WIDTH = 5
#: Gives the figures of one part of a model's benchmark, by name.
Measure = Callable[[str, str, Turn], dict[str, Any]]


class Part(NamedTuple):
    function: Measure
    release: str
    model: str
    plugin: bool
    name: str

    @property
    def row(self) -> Row:
        return {"release": self.release, "model": self.model, "plugin": self.plugin}

    def measure(self, turn: Turn) -> Row:
        _enter(self.release, self.plugin)
        return self.row | {"figures": self.function(self.model, self.name, turn)}


@functools.cache
def _enter(release: str, plugin: bool) -> None:
    os.environ["JAXGDN_PLUGIN"] = str(int(plugin))
    os.dup2(2, 1)  # What the engine prints is no result.
    engines.enter(release)


def report(function: Measure, releases: Sequence[str], parts: Mapping[str, Sequence[str]]) -> None:
    """Prints the figures of each model's `parts`."""
    jobs = [
        Job(tuple(Part(function, release, model, plugin, name) for name in names))
        for release in releases
        for model, names in parts.items()
        for plugin in (False, True)
    ]
    rows: Any = list(runner.run(jobs, WIDTH))
    rows.sort(key=lambda row: (row["release"], row["model"], row["plugin"]))
    machine = {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    print(json.dumps(machine | {"rows": rows}, indent=1))
