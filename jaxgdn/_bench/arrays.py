"""Random inputs in either library, so that a workload is written once."""

import importlib
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgdn._bench.cases import Case


class Arrays:
    """Makes JAX arrays, or with `torch=True` CUDA tensors."""

    def __init__(self, torch: bool) -> None:
        self.torch: Any = importlib.import_module("torch") if torch else None
        self.rng = np.random.default_rng(0)

    @property
    def api(self) -> ModuleType:
        return importlib.import_module("jaxgdn.torch" if self.torch else "jaxgdn")

    def of(self, values: Any, dtype: str = "int32") -> Any:
        if self.torch:
            tensor = self.torch.tensor(np.asarray(values), device="cuda")
            return tensor.to(getattr(self.torch, dtype))
        return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype)))

    def normal(self, *shape: int, dtype: str = "bfloat16") -> Any:
        if self.torch:
            return self.torch.randn(shape, dtype=getattr(self.torch, dtype), device="cuda")
        # Random data of every shape from one compiled generator: a long block, repeated.
        block = jax.random.normal(jax.random.key(self.rng.integers(2**31)), (1_000_003,), dtype)
        return _repeated(block, shape)

    def tokens(self, case: Case, count: int) -> tuple[Any, ...]:
        """qkv, a, b, A_log and dt_bias, with decays spread as in a newly initialised model.

        A "weak" gate forgets a thousand times more slowly, and a "strong" one is half open.
        """
        heads = case.heads
        gates = (heads.HV, heads.K) if heads.kda else (heads.HV,)
        step = np.exp(self.rng.uniform(math.log(1e-3), math.log(1e-1), gates))
        dt_bias = np.log(np.expm1(step)) - math.log(1000) * case.has("weak", "reflecting")
        A_log = np.log(self.rng.uniform(1, 16, heads.HV))
        return (
            self.normal(count, heads.width),
            self.normal(count, *gates),
            self.normal(count, heads.HV) + 9 * case.has("reflecting"),
            self.of(A_log * (case.lower_bound is None), "float32"),
            self.of(dt_bias * (not case.has("strong")), "float32"),
        )

    def pool(self, case: Case) -> tuple[Any, np.ndarray]:
        """One pool for all layers, and shuffled slots [layers, batch]. Slot 0 is left out."""
        used, heads = case.layers * case.batch, case.heads
        pool = self.normal(used + 1, heads.HV, heads.V, heads.K, dtype=case.floats)
        return pool, 1 + self.rng.permutation(used).reshape(case.layers, case.batch)


@jax.jit(static_argnums=1)
def _repeated(block: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.resize(block, shape)
