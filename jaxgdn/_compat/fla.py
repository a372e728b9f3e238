"""The rule as FLA and SGLang call it: separate q, k, v and gates, with a batch axis."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.recurrent import rule
from jaxgdn._ops.recurrent.prefill import CHUNK_RULE
from jaxgdn._ops.recurrent.rule_shortcuts import PROMPTS
from pallas_kernels.spec import CHUNK, INDICES, Array, ReadyTokens, Rule


def check_batched(tokens: ReadyTokens, cu_seqlens: Arg | None) -> None:
    rule.check_batched(tokens)
    if cu_seqlens:
        B = tokens.q.shape[0]
        message = f"The batch size of `q` is expected to be 1 with `cu_seqlens`, got {B}"
        contracts.require(B == 1, message)
        contracts.shape(cu_seqlens, (None,), "[sequences + 1]")
        contracts.dtype(cu_seqlens, INDICES)


def state_shape(
    tokens: ReadyTokens, initial_state: Arg | None, cu_seqlens: Arg | None, state_v_first: bool
) -> tuple[int, int, int, int]:
    """Checks FLA's arguments, and returns [sequences, HV, V, K]."""
    check_batched(tokens, cu_seqlens)
    (B, _, HV, V), K = tokens.v.shape, tokens.q.shape[3]
    sequences = cu_seqlens.size - 1 if cu_seqlens else B
    if initial_state:
        sizes, axes = ((V, K), "V, K") if state_v_first else ((K, V), "K, V")
        contracts.shape(initial_state, (sequences, HV, *sizes), f"[N, HV, {axes}]")
    return sequences, HV, V, K


def with_gates(
    given: ReadyTokens, A_log: Array, dt_bias: Array, raw_beta: bool, zeros: Callable[..., Array]
) -> ReadyTokens:
    """Marks the gates that are raw. Their parameters may have any shape of the right size."""
    if raw_beta:
        given = given._replace(beta=None, b=given.beta)
    if A_log is None:
        return given

    def shaped(x: Array, shape: tuple[int, ...]) -> Array:
        fits = hasattr(x, "shape") and math.prod(x.shape) == math.prod(shape)
        return x.reshape(shape) if fits and x.shape != shape else x

    gate = tuple(given.g.shape[2:])
    dt_bias = zeros(gate) if dt_bias is None else shaped(dt_bias, gate)
    return given._replace(A_log=shaped(A_log, gate[:1]), dt_bias=dt_bias)


def each_token_array(function: Callable[[Array], Array], tokens: ReadyTokens) -> ReadyTokens:
    """Applies `function` to the arrays that have a token axis."""
    *arrays, A_log, dt_bias = tokens
    return ReadyTokens._make([*[x if x is None else function(x) for x in arrays], A_log, dt_bias])


def by_batch(states: Array, B: int, T: int) -> Array:
    """The states before each chunk, with a batch axis."""
    each = len(states) if B == 1 else -(-T // CHUNK)
    return states[: B * each].reshape(B, each, *states.shape[1:])


class Keywords(NamedTuple):
    """The rest of FLA's keywords, up to its release 0.6.2."""

    use_gate_in_kernel: bool = False
    A_log: Array = None
    dt_bias: Array = None
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    return_intermediate_states: bool = False
    #: The former name of `state_v_first`.
    transpose_state_layout: bool = False
    #: These change no result. Chunks are always found on the device, and states always kept.
    cu_seqlens_cpu: Array = None
    chunk_indices: Array = None
    use_graph: bool = False
    max_num_seqs: int | None = None
    disable_recompute: bool = False
    #: Any other value of these is refused.
    chunk_size: int = CHUNK
    cp_context: Any = None
    head_first: bool = False

    def check(self, cu_seqlens: Array) -> None:
        if self.chunk_size != CHUNK:
            raise NotImplementedError(f"`chunk_size` must be {CHUNK}, got {self.chunk_size}")
        if self.cp_context is not None:
            raise NotImplementedError("`cp_context` must be None: there is no context parallelism")
        if self.head_first:
            raise NotImplementedError("`head_first` must be False: pass [B, T, H, ...] arrays")
        if self.use_gate_in_kernel and self.A_log is None:
            raise ValueError("`use_gate_in_kernel` needs `A_log`")
        if self.allow_neg_eigval and not self.use_beta_sigmoid_in_kernel:
            raise ValueError("`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel`")
        most = self.max_num_seqs if self.use_graph and cu_seqlens is not None else None
        if most is not None and len(cu_seqlens) != most + 1:
            raise ValueError(f"`cu_seqlens` must be padded to `max_num_seqs` + 1 = {most + 1}")

    def tokens(self, given: ReadyTokens, zeros: Callable[..., Array]) -> ReadyTokens:
        A_log = self.A_log if self.use_gate_in_kernel else None
        return with_gates(given, A_log, self.dt_bias, self.use_beta_sigmoid_in_kernel, zeros)

    def options(self, scale: float | None, l2norm: bool) -> dict[str, Any]:
        return {
            "rule": Rule(scale, l2norm, None, 2.0 if self.allow_neg_eigval else 1.0),
            "chunk_states": self.return_intermediate_states,
        }


def fla_chunk_gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    scale: float | None = None,
    initial_state: jax.Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: jax.Array | None = None,
    backend: BackendName = "auto",
    deterministic: bool = False,
    **keywords: Any,
) -> tuple[Any, ...]:
    """`gated_delta_rule` with the signature of FLA's `chunk_gated_delta_rule`.

    q and k are [B, T, H, K], v is [B, T, HV, V], and the log decay g and beta are [B, T, HV].
    For KDA, g is [B, T, HV, K]. States are [N, HV, K, V], unlike everywhere else in jaxgdn, unless
    `state_v_first`.

    Args:
      backend: Any of `prefill`'s. Under a gradient, its two further forms mean "mosaic".
      keywords: FLA's others. With `use_gate_in_kernel`, g is raw and goes with `A_log` and perhaps
        `dt_bias`. With `use_beta_sigmoid_in_kernel`, beta is raw, and `allow_neg_eigval` doubles
        its sigmoid. `cp_context`, `head_first` and a `chunk_size` other than 64 are refused.

    Returns:
      The output in the shape of v, and the float32 final state or None. With
      `return_intermediate_states`, also the state before each chunk, [B, NT, HV, K, V]. As in FLA,
      that call has no gradients.
    """
    more, given = Keywords(**keywords), ReadyTokens(q, k, v, g, beta)
    more.check(cu_seqlens)
    state_v_first = state_v_first or more.transpose_state_layout
    initial = None if initial_state is None else Arg.of("initial_state", initial_state)
    offsets = None if cu_seqlens is None else Arg.of("cu_seqlens", cu_seqlens)
    shape = state_shape(rule.described(JAX, given), initial, offsets, state_v_first)

    def layout(state: jax.Array) -> jax.Array:
        return state if state_v_first else state.swapaxes(-2, -1)

    tokens, options = more.tokens(given, jnp.zeros), more.options(scale, use_qk_l2norm_in_kernel)
    options |= {"backend": backend, "deterministic": deterministic}
    first = (jnp.zeros(shape) if initial_state is None else layout(initial_state)).astype("float32")
    if more.return_intermediate_states:
        out, final, *states = _with_chunk_states(tokens, first, cu_seqlens, **options)
    else:
        out, final, *states = rule.run(JAX, PROMPTS, tokens, first, cu_seqlens, **options)
    return out, layout(final) if output_final_state else None, *map(layout, states)


def _with_chunk_states(
    tokens: ReadyTokens, first: jax.Array, cu_seqlens: jax.Array | None, **options: Any
) -> tuple[jax.Array, ...]:
    B, T = tokens.v.shape[:2]
    out, states, final, _ = JAX.run(
        CHUNK_RULE,
        each_token_array(JAX.merge_rows, tokens),
        first,
        jnp.arange(len(first), dtype=jnp.int32),
        jnp.arange(B + 1, dtype=jnp.int32) * T if cu_seqlens is None else cu_seqlens,
        *[None] * 3,
        **options,
    )
    return out.reshape(tokens.v.shape), final, by_batch(states, B, T)
