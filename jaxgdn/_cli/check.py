"""`jaxgdn check`: runs what this device gets against float64, and prints a table in Markdown."""

import warnings

import numpy as np

from jaxgdn._cli import info, trials
from jaxgdn._cli.reference import wide
from jaxgdn._core.backends import BackendName, device_of
from jaxgdn._core.operation import OPERATIONS


def run() -> int:
    device, failures = device_of(), 0
    print(*info.machine(device), "", sep="\n")
    print("| Operations | Case | Backend | Error | Bound | Result |", "|---" * 6 + "|", sep="\n")
    for trial in trials.TRIALS:
        names = trial.operations.split()
        backend = OPERATIONS[names[0]].choose("auto", device, False).backend
        # If a kernel hangs, the last line says which.
        print(f"| {', '.join(names)} | {trial.case} | {backend} |", end=" ", flush=True)
        error, result = _attempt(trial, backend)
        print(f"{error:.1e} | {trial.bound:.0e} | {result} |", flush=True)
        failures += result != "ok"
    if failures:
        print(f"\n{failures} of {len(trials.TRIALS)} FAILED. Please report this table.")
        print('Until then, backend="xla" avoids the kernels.')
    else:
        print(f"\nAll {len(trials.TRIALS)} agree with float64.")
    return int(failures > 0)


def _attempt(trial: trials.Trial, backend: BackendName) -> tuple[float, str]:
    """The worst relative error, and the verdict. A fault must not cost the other rows."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Run `jaxgdn check`")
            pairs = wide(list(trial.run(trials.Inputs(), backend=backend)))
        error = np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])
    except Exception as fault:
        cause = " ".join(str(fault).replace("|", "/").split())
        return np.nan, f"FAILED with {type(fault).__name__}: {cause[:200]}"
    return error, "ok" if error <= trial.bound else "MISMATCH"
