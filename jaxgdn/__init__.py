"""Gated DeltaNet and KDA inference kernels for JAX. Torch callers import `jaxgdn.torch`."""

from jaxgdn._backends import FallbackWarning
from jaxgdn._debug import debug
from jaxgdn._ops.cache import ReplayCache, copy_slots, flush, reset
from jaxgdn._ops.decode import decode
from jaxgdn._ops.replay import replay_decode
from jaxgdn._ops.verify import commit, verify
