"""The flags under which the scripted life is run, and the comparison of two runs of it.

To run scenarios by hand, with the plug-in on against off:

    python tests/support/sglang_scenarios.py sglang-1.0.1 gdn-decode kda-tree

With no scenario named, all of that release's are run. `--off` runs the engine alone.
"""

import argparse
import shutil
import time

import engines
import numpy as np

ON_GPU = bool(shutil.which("nvidia-smi"))
#: Each is one of two shards. Triton's interpreter is slow, so the CPU gets few and small heads.
MODELS = {
    "gdn": {"heads": (8, 16)} if ON_GPU else {"heads": (2, 4), "size": 32},
    "kda": {"heads": (16, 16)} if ON_GPU else {"heads": (4, 4), "size": 32},
}
MODELS = {name: sizes | {"kda": name == "kda", "shards": 2} for name, sizes in MODELS.items()}
FLAGS = {
    "decode": {},
    "replay": {"replay": True, "script": "converse"},
    "int8": {"states": "int8", "gate": "sigmoid"},
    "int8-tree": {"states": "int8", "drafts": 4, "tree": True},
    "chain": {"drafts": 4},
    "tree": {"drafts": 4, "tree": True},
    "rings": {"drafts": 4, "replay_spec": True},
    "pages": {"drafts": 4, "page_major": True},
    "shard": {"heads": (16, 32), "shards": 16, "drafts": 4},
    "narrow": {"state_dtype": "bfloat16", "drafts": 4, "tree": True},
    "bounded": {"lower_bound": -5.0, "drafts": 4},
    "graphs": {"prefill_graphs": True},
    "scoring": {"scoring": True, "script": "score"},
}
SCENARIOS = {
    f"{model}-{name}": MODELS[model] | flags for model in MODELS for name, flags in FLAGS.items()
}
del SCENARIOS["kda-scoring"], SCENARIOS["gdn-bounded"]
FIRST_RELEASES = {"scoring": "0.5.20", "kda-graphs": "0.5.22", "gdn-graphs": "1.0.1"}
#: Of a head's output or state, relative to its norm. Both runs round to bfloat16 in many places.
TOLERANCE = 0.04


def scenarios_of(release):
    newer = tuple(name for name, first in FIRST_RELEASES.items() if release < f"sglang-{first}")
    return [name for name in SCENARIOS if not name.endswith(newer)]


def reference(flags):
    """The flags for SGLang alone, without two faults of its own.

    Under its rings its next turns are wrong, and 0.5.22's prefill graphs skip Kimi's sigmoid.
    """
    flags = flags | {"prefill_graphs": False}
    return flags | ({"replay": False, "extra_buffer": False} if flags.get("replay") else {})


def errors(on, off):
    """The worst row's error in each thing seen. Conv states are copies of inputs, so exact."""
    assert list(on.seen) == list(off.seen)
    found = {}
    for what, expected in off.seen.items():
        assert on.seen[what].shape == expected.shape, what
        size = np.linalg.norm(expected, axis=-1)
        error = np.linalg.norm(on.seen[what] - expected, axis=-1)
        error /= np.maximum(size, size.mean() + 1e-9)
        exact = "conv" in what or "unused" in what
        found[what] = np.inf if exact and error.any() else error.max()
    return found


def mismatches(on, off):
    return {what: float(x) for what, x in errors(on, off).items() if not x < TOLERANCE}


def show(name, on, off):
    print(f"  SGLang's kernels: {sorted((on or off).engine_kernels)}")
    if on:
        print(f"  ours: {sorted(on.operations)}; late compiles: {on.late_compiles}; {on.log}")
        wrong = mismatches(on, off)
        print(f"  {name}: worst error {max(errors(on, off).values()):.4f}, {len(wrong)} wrong")
        print(*(f"    {what}: {x:.3f}\n" for what, x in list(wrong.items())[:12]), end="")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("release", choices=engines.SGLANG)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--off", action="store_true")
    args = parser.parse_intermixed_args()
    with (
        engines.Process(args.release) as engine,
        engines.Process(args.release, JAXGDN_PLUGIN="1") as plugged,
    ):
        for name in args.names or scenarios_of(args.release):
            try:
                start, flags = time.monotonic(), SCENARIOS[name]
                off = engine("sglang_life.live", **reference(flags))
                print(f"{name}: {time.monotonic() - start:.1f} s off", flush=True)
                show(name, None if args.off else plugged("sglang_life.live", **flags), off)
            except RuntimeError as error:
                print(f"{name}: {error}", flush=True)


if __name__ == "__main__":
    main()
