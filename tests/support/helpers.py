"""Random inputs, tolerances and backend lists."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import f64

import jaxgdn
from jaxgdn._core.backends import MOSAIC, device_of

#: Relative error of a result that was rounded to each dtype once.
ROUNDING = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
#: Of the prefill kernel, which multiplies in bfloat16.
TOLERANCE = 1e-2
#: The compiler options that undo conftest.py's choice of XLA's older emitters, if it made one.
USUAL_EMITTERS = (
    {"xla_backend_extra_options": ""} if "fusion_emitters" in os.getenv("XLA_FLAGS", "") else {}
)


def backends(*names, gpu_only=()):
    """Parametrises a test by `backend`. Those that need a GPU are marked.

    Without a GPU, "triton" runs in Triton's interpreter unless it is in `gpu_only`.
    """
    on_gpu = ("mosaic", "mosaic-portable", "mosaic-split", "mosaic-fused", *gpu_only)
    marked = [pytest.param(n, marks=pytest.mark.gpu if n in on_gpu else ()) for n in names]
    return pytest.mark.parametrize("backend", marked)


def is_portable_gpu():
    return device_of().has("cp.async") and not device_of().has("wgmma")


def here(backend):
    """On a GPU other than Hopper, or under JAXGDN_EMULATE, GPU tests run the portable kernels."""
    is_hoppers = backend in ("mosaic", "mosaic-fused")
    return "mosaic-portable" if is_hoppers and is_portable_gpu() else backend


needs_mosaic = pytest.mark.skipif(bool(MOSAIC.software_obstacle()), reason="this JAX is too old")
every_backend = backends("xla", "interpret", "mosaic")
every_decode_backend = backends("xla", "interpret", "mosaic", "triton")
#: For runs that would take the interpreter minutes.
compiled_backends = backends("xla", "mosaic")
compiled_decode_backends = backends("xla", "mosaic", "triton", gpu_only=["triton"])


def ints(*values):
    return np.array(values, np.int32)


def on_device(*values):
    """Indices that only debug mode checks."""
    return jnp.array(values, jnp.int32)


def offsets(*lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def cast(x, dtype):
    return np.asarray(x).astype(jnp.dtype(dtype))


@dataclasses.dataclass
class Model:
    """A seeded source of NumPy inputs for one head geometry."""

    H: int = 1
    HV: int = 2
    K: int = 64
    V: int = 64
    kda: bool = False
    dtype: str = "float32"
    state: str = "float32"
    seed: int = 0
    #: The mean of A_log. At -9 the decay is about 1e-4 a step.
    log_rate: float = -2.0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.gate_shape = (self.HV, self.K) if self.kda else (self.HV,)
        self.width = 2 * self.H * self.K + self.HV * self.V
        self.A_log = self.normal(self.HV) * np.float32(0.5) + np.float32(self.log_rate)
        self.dt_bias = self.normal(*self.gate_shape)

    def __str__(self):
        kind = "kda" if self.kda else "gdn"
        return f"{kind}-{self.H}x{self.HV}-K{self.K}-V{self.V}-{self.dtype}-{self.state}"

    def fresh(self):
        """The same model with its random stream started again."""
        return dataclasses.replace(self)

    def normal(self, *shape, dtype="float32"):
        return cast(self.rng.standard_normal(shape, np.float32), dtype)

    def tokens(self, count):
        """qkv, a, b, A_log and dt_bias."""
        shapes = (self.width,), self.gate_shape, (self.HV,)
        return *(self.normal(count, *s, dtype=self.dtype) for s in shapes), self.A_log, self.dt_bias

    def pool(self, slots):
        return self.normal(slots, self.HV, self.V, self.K, dtype=self.state)


def e(i, size=128):
    return np.eye(size, dtype=np.float32)[i]


def plain_tokens(q, k, v, *, g=0.0, b=30.0, dtype="float32"):
    """Tokens of one head from rows of q, k and v, with log decay g. b = 30 makes beta 1."""
    q, k, v = (np.atleast_2d(x) for x in (q, k, v))
    count = max(map(len, (q, k, v)))
    qkv = np.concatenate([np.broadcast_to(x, (count, x.shape[1])) for x in (q, k, v)], axis=1)
    a = np.log(np.expm1(-g)) if g else -100.0
    a, b = (np.full((count, 1), x, np.float32) for x in (a, b))
    return cast(qkv, dtype), a, b, np.zeros(1, np.float32), np.zeros(1, np.float32)


#: The options under which `plain_tokens` are used as they are.
RAW = {"scale": 1.0, "l2norm": False}


def relative_error(got, want):
    got, want = f64(got), f64(want)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def assert_close(got, want, tolerance=1e-5):
    """In norm over the whole array, and within a few times that in its worst element and each row.

    A row is measured by its own size. One below the median may be a sum that nearly cancels, with
    the rounding of its terms, so it counts as up to four times that size.
    """
    got, want = np.atleast_2d(f64(got), f64(want))
    assert relative_error(got, want) <= tolerance
    assert np.abs(got - want).max(initial=0) <= 4 * tolerance * np.abs(want).max(initial=0)
    if want.size:
        errors, sizes = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (got - want, want))
        bounds = 4 * tolerance * np.clip(np.median(sizes), sizes, 4 * sizes)
        for row, (error, bound) in enumerate(zip(errors, bounds, strict=True)):
            assert error <= bound, f"row {row} of size {sizes[row]:.1e} is {error:.1e} off"


def assert_same_bits(got, want):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.shape == y.shape
        assert f64(x).tobytes() == f64(y).tobytes()


def lower_for_cuda(function, *args, **jit_options):
    """The StableHLO text of `function`, lowered for a GPU that the host need not have."""
    lowered = jax.jit(function, **jit_options).trace(*args).lower(lowering_platforms=("cuda",))
    return lowered.as_text()


def cache_for(model, slots, ring_length, ring_dtype="float32", fill=np.nan):
    """A cache with random states, and with `fill` in every ring entry."""
    options = {"ring_length": ring_length, "ring_dtype": ring_dtype, "kda": model.kda}
    cache = jaxgdn.ReplayCache.create(model.pool(slots), num_key_heads=model.H, **options)
    rings = {k: jnp.full_like(getattr(cache, k), fill) for k in ("deltas", "keys", "log_decays")}
    return dataclasses.replace(cache, **rings)


def true_pool(cache):
    return jaxgdn.flush(cache, np.arange(len(cache.pool), dtype=np.int32), backend="xla").pool


def separate(model, tokens):
    """q, k, v, g and beta, as FLA takes them but with no batch axis."""
    qkv, a, b, A_log, dt_bias = tokens
    q, k, v = np.split(qkv, [model.H * model.K, 2 * model.H * model.K], axis=1)
    g = -np.exp(A_log.reshape(-1, *[1] * (dt_bias.ndim - 1))) * np.logaddexp(0, f64(a) + dt_bias)
    heads = [
        x.reshape(len(qkv), -1, size) for x, size in ((q, model.K), (k, model.K), (v, model.V))
    ]
    return *heads, cast(g, "float32"), cast(1 / (1 + np.exp(-f64(b))), "float32")


def qwen(**changes):
    return Model(**{"K": 128, "V": 128, "dtype": "bfloat16"} | changes)


def conv_inputs(tokens, channels=130, width=4, dtype="float32"):
    """x, weight, conv_state and bias."""
    normal = Model().normal
    shapes = (tokens, channels), (channels, width), (4, channels, width - 1), (channels,)
    return [normal(*shape, dtype=dtype) for shape in shapes]


def conv_sequences(x, weight, state, bias, slots, cu, fresh=None, silu=True):
    out, state = np.zeros(x.shape), f64(state)
    for n, slot in enumerate(slots):
        if 0 <= slot < len(state):
            history = (
                0 * np.nan_to_num(state[slot]) if fresh is not None and fresh[n] else state[slot]
            )
            out[cu[n] : cu[n + 1]], state[slot] = oracle.conv(
                history, x[cu[n] : cu[n + 1]], weight, bias, silu
            )
    return out, state


def memory_of(lowered):
    """XLA's emitters decide what is fused, and so what needs a temporary."""
    return lowered.compile(USUAL_EMITTERS or None).memory_analysis()


def assert_updated_in_place(function, pool, *args):
    """From the compiled program: the pool is aliased, and no temporary could hold a copy."""
    memory = memory_of(jax.jit(function, donate_argnums=0).lower(pool, *args))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(pool))
    assert memory.alias_size_in_bytes >= size
    assert memory.temp_size_in_bytes < size / 8
