"""Errors from JAX: wrong shapes and dtypes always, and wrong values where they can be seen."""

import dataclasses
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import Model, cache_for, ints, offsets

import jaxgdn

MODEL = Model(H=2, HV=4, K=8, V=6)
NAMES = "qkv", "a", "b", "A_log", "dt_bias"


def arguments(operation, **changes):
    model = MODEL.fresh()
    x = dict(zip(NAMES, model.tokens(3), strict=True)) | {"slots": ints(2, 0, -1), "backend": "xla"}
    x |= (
        {"pool": model.pool(4)}
        if operation in ("decode", "prefill")
        else {"cache": cache_for(model, 4, 4, fill=0)}
    )
    x |= {"cu_seqlens": offsets(1, 2, 0)} if operation in ("prefill", "verify") else {}
    x |= {"max_draft": 2} if operation == "verify" else {}
    return x | {
        name: change(x.get(name)) if callable(change) else change
        for name, change in changes.items()
    }


@pytest.mark.parametrize("operation", ["decode", "replay_decode", "verify", "prefill"])
@pytest.mark.parametrize(
    ("changes", "error", "phrase"),
    [
        ({"qkv": lambda x: x[0]}, ValueError, "`qkv` must be a 2D tensor"),
        ({"qkv": lambda x: x[:, 1:]}, ValueError, "Invalid packed `qkv` last dim 55"),
        ({"qkv": lambda x: np.pad(x, ((0, 0), (0, 16)))}, ValueError, "Invalid head config"),
        (
            {"qkv": lambda x: x.astype(np.int32)},
            TypeError,
            "`qkv` must be bfloat16, float16 or float32, got int32",
        ),
        (
            {"a": lambda x: x[:2]},
            ValueError,
            "`a` must have shape [tokens, HV] = (3, 4), got (2, 4)",
        ),
        ({"a": np.zeros((3, 4, 8), np.float32)}, ValueError, "`dt_bias` must have shape [HV, K]"),
        ({"b": lambda x: x.T}, ValueError, "`b` must have shape"),
        ({"A_log": lambda x: x[:1]}, ValueError, "`A_log` must have shape"),
        ({"A_log": 1.0}, TypeError, "`A_log` must be a JAX or NumPy array"),
        ({"b": None}, TypeError, "`b` must be a JAX or NumPy array"),
        ({"slots": lambda x: x[None]}, ValueError, "`slots` must have shape"),
        ({"slots": lambda x: x.astype(np.float32)}, TypeError, "`slots` must be integers, got"),
        ({"scale": np.ones(2)}, TypeError, "`scale` must be a Python number"),
        ({"lower_bound": 1.0}, ValueError, "`lower_bound`"),
        ({"backend": "pallas"}, ValueError, "Unsupported `backend` 'pallas'"),
        ({"backend": "mosaic"}, ValueError, "`backend` 'mosaic' cannot run"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_shared_rules(operation, changes, error, phrase):
    with pytest.raises(error, match=re.escape(phrase)):
        getattr(jaxgdn, operation)(**arguments(operation, **changes))


KDA = {"a": np.zeros((3, 4, 8), np.float32), "dt_bias": np.zeros((4, 8), np.float32)}


@pytest.mark.parametrize(
    ("operation", "changes", "error", "phrase"),
    [
        ("decode", {"pool": lambda x: x[0]}, ValueError, "`pool` must be a 4D tensor"),
        ("replay_decode", {"cache": lambda x: x.pool}, TypeError, "`cache` must be a ReplayCache"),
        ("replay_decode", KDA, ValueError, "kda=True"),
        ("replay_decode", {"force_flush": ints(1)}, ValueError, "`force_flush` must have shape"),
        ("verify", {"max_draft": 5}, ValueError, "ring of 4 is too short for `max_draft` = 5"),
        ("verify", {"max_draft": 0}, ValueError, "`max_draft` must be at least 1"),
        ("verify", {"parents": ints(0)}, ValueError, "`parents` must have shape"),
        ("prefill", {"cu_seqlens": ints(0, 3)}, ValueError, "`cu_seqlens` must have shape"),
        (
            "prefill",
            {"fresh": np.zeros(3, np.float32)},
            TypeError,
            "`fresh` must be bool or integers",
        ),
    ],
)
def test_own_rules(operation, changes, error, phrase):
    with pytest.raises(error, match=re.escape(phrase)):
        getattr(jaxgdn, operation)(**arguments(operation, **changes))


@pytest.mark.parametrize(
    "changes", [{"num_key_heads": 3}, {"ring_length": 0}, {"ring_dtype": "int8"}]
)
def test_cache_rules(changes):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(changes))}`"):
        jaxgdn.ReplayCache.create(MODEL.pool(1), **{"num_key_heads": 2} | changes)


def with_cursor(cache):
    return dataclasses.replace(cache, cursors=cache.cursors.at[0].set(9))


@pytest.mark.parametrize(
    ("operation", "changes", "phrase"),
    [
        ("decode", {"slots": ints(2, -1, 2)}, "duplicate live slot: 2"),
        ("replay_decode", {"cache": with_cursor}, "cursor is out of range: 9 in row 1"),
        ("prefill", {"cu_seqlens": ints(0, 2, 1, 3)}, "`cu_seqlens` is decreasing"),
        ("prefill", {"cu_seqlens": ints(0, 2, 3, 4)}, "outside the 3 tokens"),
        ("verify", {"cu_seqlens": ints(0, 3, 3, 3)}, "more than `max_draft`"),
        ("verify", {"parents": np.ones((3, 2), np.int32)}, "`parents` must name earlier drafts"),
    ],
)
def test_values_are_checked_on_the_host_and_in_debug_mode(operation, changes, phrase):
    function, x = getattr(jaxgdn, operation), arguments(operation, **changes)
    for name in changes.keys() - {"cache"}:
        for indices in (x[name], x[name].tolist()):
            with pytest.raises(ValueError, match=phrase):
                function(**x | {name: indices})
        x[name] = jax.device_put(x[name])
    function(**x)
    with jaxgdn.debug():
        function(**arguments(operation))
        with pytest.raises(ValueError, match=phrase):
            function(**x)


@pytest.mark.parametrize(
    "accepted", [ints(2, 0, 0), ints(0, -1, 0), np.array([[0, -1], [1, 0], [5, 5]], np.int32)]
)
def test_accepted_drafts_are_checked(accepted):
    x = arguments("verify")
    _, cache = jaxgdn.verify(**x)
    jaxgdn.commit(cache, x["slots"], ints(1, 2, 9))
    with pytest.raises(ValueError, match="`accepted`"):
        jaxgdn.commit(cache, x["slots"], accepted)
    with jaxgdn.debug(), pytest.raises(ValueError, match="`accepted`"):
        jaxgdn.commit(cache, x["slots"], jax.device_put(accepted))


def test_debug_mode_under_jit_and_free_when_off():
    x = arguments("decode")
    step = jax.jit(lambda slots: jaxgdn.decode(**x | {"slots": slots}))
    step(ints(1, 1, 1))
    assert "callback" not in step.lower(x["slots"]).as_text()
    with jaxgdn.debug(), pytest.raises(jax.errors.JaxRuntimeError, match="duplicate live slot"):
        jax.block_until_ready(step(ints(1, 1, 1)))
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()  # Or the next barrier raises the same error.


@pytest.mark.portability
def test_importing_loads_no_torch_starts_no_device_and_sets_no_variable():
    script = """
import os, sys, jax
del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
before = dict(os.environ)
import jaxgdn
assert os.environ == before
from jax._src import xla_bridge
assert not {"torch", "triton"} & set(sys.modules) and not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
