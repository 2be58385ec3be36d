"""The primitive that serves requests from a pool of states, and the JAX operations that define it.

Its operands are named as the arguments of `causal_conv1d_update`. ``kernel`` is ``(window,
channels)``, the indices are int32, and ``x``, the gates and ``skip`` are ``(tokens, any width)``.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.core.mixer import PER_TOKEN, gated
from jax_rrconv._src.core.operation import Dims, Operation, jvp_of
from jax_rrconv._src.core.primitives import vary_alike
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, accumulator, rounded

# The operands that have an entry for each request.
PER_REQUEST = ("slots", "cumulative_lengths", "has_state", "rejected")


@dataclasses.dataclass(frozen=True)
class Update:
    operands: tuple[str, ...]
    offsets: tuple[int, ...]  # for each of PER_TOKEN, the first of its channels that is read
    activation: str | None
    implementation: str | ForcedFamily | None


def bind_update(op: Update, arrays: Arrays) -> list[jax.Array]:
    """The outputs and the pool."""
    return update_p.bind(*vary_alike([arrays[role] for role in op.operands]), op=op)


def cut_channels(op: Update, arrays: Arrays) -> tuple[Update, dict[str, jax.Array]]:
    """The same call on arrays that hold only the channels that it reads."""
    count = arrays["kernel"].shape[-1]
    cut = {
        role: lax.slice_in_dim(arrays[role], first, first + count, axis=1)
        for role, first in zip(PER_TOKEN, op.offsets, strict=True)
        if role in arrays
    }
    return dataclasses.replace(op, offsets=(0,) * len(PER_TOKEN)), {**arrays, **cut}


def _rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(array, indices, axis=0, mode="clip")


def _advance(states: jax.Array, steps: jax.Array) -> jax.Array:
    """Moves each request's state ``steps`` tokens on, or back, with zeros for what it lacks."""
    rows = steps[:, None] + jnp.arange(states.shape[1], dtype=jnp.int32)[None]
    return jnp.take_along_axis(
        states, rows[..., None], 1, mode="fill", fill_value=0, wrap_negative_indices=False
    )


def _add_earlier_taps(
    sums: jax.Array,
    inputs: jax.Array,
    past: jax.Array,
    kernel: jax.Array,
    request: jax.Array,
    position: jax.Array,
) -> jax.Array:
    """Each token has a ``position`` in its ``request``, before which lies that one's ``past``."""
    reach, count = past.shape[1], inputs.shape[0]
    inputs = jnp.pad(inputs, [(reach, 0), (0, 0)])
    past = jnp.pad(past, [(0, 0), (0, reach), (0, 0)])

    @partial(jax.checkpoint, prevent_cse=False)
    def add_tap(tap: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shifted = lax.dynamic_slice_in_dim(inputs, tap, count).astype(kernel.dtype)
        own = jnp.where((position >= reach - tap)[:, None], shifted, 0) * kernel[None, tap]
        stored = lax.dynamic_slice_in_dim(past, tap, reach, 1) * kernel[None, None, tap]
        return totals[0] + own, totals[1] + stored

    # The heads are what the state adds to a request's first outputs.
    start = tuple(vary_alike([sums, jnp.zeros_like(past[:, :reach]), kernel])[:2])
    sums, heads = lax.fori_loop(0, reach, add_tap, start, unroll=reach < SHORT_WINDOW)
    head = heads.at[request, position].get(mode="clip")
    return sums + jnp.where((position < reach)[:, None], head, 0)


def define_update(op: Update, arrays: Arrays) -> list[jax.Array]:
    _, a = cut_channels(op, arrays)
    pool, x, slots = a["pool"], a["x"], a["slots"]
    (capacity, history, channels), window, wide = pool.shape, len(a["kernel"]), accumulator(x.dtype)
    if 0 in (capacity, channels, len(x), len(slots)):
        return [jnp.zeros_like(x), pool]

    # Indices are brought into range first, exactly as the kernels do it.
    token, is_ragged = jnp.arange(len(x), dtype=jnp.int32), "cumulative_lengths" in a
    bounds, request = jnp.arange(len(x) + 1, dtype=jnp.int32), token
    if is_ragged:
        bounds = lax.cummax(a["cumulative_lengths"].clip(0, len(x)))
        request = jnp.searchsorted(bounds[1:-1], token, side="right", method="scan_unrolled")
    starts, lengths = bounds[:-1], jnp.diff(bounds)
    is_active = (slots >= 0) & (slots < capacity) & (lengths > 0)
    is_served = _rows(is_active, request) & (token >= bounds[0]) & (token < bounds[-1])
    served = lambda values: jnp.where(is_served[:, None], values, 0)

    inputs = gated(served(x), served(a["in_gate"])) if "in_gate" in a else served(x)
    has_state = is_active & a.get("has_state", True)
    states = jnp.where(has_state[:, None, None], _rows(pool, slots), 0)
    if "rejected" in a:
        states = _advance(states, -a["rejected"].clip(0, history - window + 1))
    # The old states are read before any is written, which lets XLA update the pool in place.
    states = lax.optimization_barrier(states)

    kernel = rounded(a["kernel"], x.dtype).astype(wide)
    z = inputs.astype(wide) * kernel[-1:]
    if window > 1:
        past = states[:, 1 - window :].astype(wide)
        if is_ragged:
            z = _add_earlier_taps(z, inputs, past, kernel, request, token - _rows(starts, request))
        else:
            z += (past * kernel[None, :-1]).sum(1)
    y = served(z + rounded(a["bias"], x.dtype).astype(wide)[None] if "bias" in a else z)
    y = y if op.activation is None else ACTIVATIONS[op.activation](y)
    y = y * served(a["out_gate"]).astype(wide) if "out_gate" in a else y
    y = y + a["skip"].astype(wide) if "skip" in a else y

    if is_ragged:
        position = lengths[:, None] + jnp.arange(-history, 0, dtype=jnp.int32)[None]
        new = _rows(inputs, starts[:, None] + position).astype(pool.dtype)
        latest = jnp.where((position >= 0)[..., None], new, _advance(states, lengths))
    else:
        latest = jnp.concatenate([states, inputs[:, None].astype(pool.dtype)], 1)[:, 1:]
    written = jnp.where(is_active, slots, capacity)
    return [served(y).astype(x.dtype), pool.at[written].set(latest, mode="drop")]


def _require_xla(op: Update, transformation: str) -> None:
    if op.implementation not in (None, "xla"):
        raise ValueError(
            f"causal_conv1d_update runs on the XLA path under {transformation}, so it cannot have "
            f"implementation={op.implementation!r} there."
        )


def _jvp(op: Update, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    _require_xla(op, "differentiation")
    return jvp_of(define_update, op, arrays, tangents)


class UpdateOperation(Operation):
    def result_types(self, *avals: Any, op: Update) -> list[Any]:
        arrays = dict(zip(op.operands, avals, strict=True))
        pool, x = arrays["pool"], arrays["x"]
        return [x.update(shape=(x.shape[0], pool.shape[-1]), weak_type=False), pool]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Update) -> list[jax.Array]:
        _require_xla(op, "vmap")
        return self.batch_expansion(args, dims, op)


update_p = UpdateOperation("update", "update")
update_p.define(define_update, _jvp)
