"""The primitive that serves requests from a pool of states, and the JAX operations that define it.

Its operands are named as the arguments of `causal_conv1d_update`. ``kernel`` is ``(window,
channels)``, the indices are int32, and ``x``, the gates and ``skip`` are ``(tokens, any width)``.
Its results are the `Parts` of y, and then the pool.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.core.mixer import PER_TOKEN, gated
from jax_rrconv._src.core.operation import Dims, Operation, jvp_of
from jax_rrconv._src.core.parts import WHOLE, Parts
from jax_rrconv._src.core.primitives import bind_by_role, vary_alike
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, accumulator
from jax_rrconv._src.core.token_taps import sum_over_taps

# The operands that describe the requests, and so have no channels.
REQUESTS = ("slots", "cumulative_lengths", "has_state", "rejected", "parents")


@dataclasses.dataclass(frozen=True)
class Update:
    offsets: tuple[int, ...]  # for each of PER_TOKEN, the first of its channels that is read
    activation: str | None
    implementation: str | ForcedFamily | None
    dilation: int
    parts: Parts
    has_kernel: bool  # if not it is zeros, which a launch need not be given
    operands: tuple[str, ...] = ()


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


def _places(op: Update, arrays: Arrays, latest: jax.Array, first: jax.Array) -> jax.Array:
    """``(window, tokens)``: the row of each input, among the tokens and then all states' rows.

    ``latest`` is the last row of each token's state, and ``first`` its request's first token.
    """
    tokens, window = len(first), len(arrays["kernel"])
    token = jnp.arange(tokens, dtype=jnp.int32)
    if "parents" not in arrays:
        earlier = token[None] - op.dilation * jnp.arange(window, dtype=jnp.int32)[::-1, None]
        return jnp.where(earlier >= first[None], earlier, earlier + (latest + 1 - first)[None])
    parents = arrays["parents"]
    parents = jnp.where((parents >= first) & (parents < token), parents, latest)
    parent = lambda _, rows: jnp.where(rows < tokens, _rows(parents, rows), rows - 1)
    step = lambda rows, _: (lax.fori_loop(0, op.dilation, parent, rows), rows)
    start, unroll = vary_alike([token, parents])[0], window <= SHORT_WINDOW
    return lax.scan(step, start, length=window, reverse=True, unroll=unroll)[1]


def define_update(op: Update, arrays: Arrays) -> list[jax.Array]:
    _, a = cut_channels(op, arrays)
    pool, x, slots = a["pool"], a["x"], a["slots"]
    (capacity, history, channels), wide = pool.shape, accumulator(x.dtype)
    if 0 in (capacity, channels, len(x), len(slots)):
        return [*op.parts.finish(jnp.zeros_like(x)), pool]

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
        spare = history - (len(a["kernel"]) - 1) * op.dilation
        states = _advance(states, -a["rejected"].clip(0, spare))
    # The old states are read before any is written, which lets XLA update the pool in place.
    states = lax.optimization_barrier(states)

    table = jnp.concatenate([inputs.astype(pool.dtype), lax.collapse(states, 0, 2)])
    places = _places(op, a, len(x) + (request + 1) * history - 1, _rows(starts, request))
    y = sum_over_taps(a, lambda tap: (_rows(table, places[tap]), is_served))
    y = y if op.activation is None else ACTIVATIONS[op.activation](y)
    y = y * served(a["out_gate"]).astype(wide) if "out_gate" in a else y
    y = y + a["skip"].astype(wide) if "skip" in a else y
    outputs = [part.astype(x.dtype) for part in op.parts.finish(served(y))]
    if "parents" in a:
        return [*outputs, pool]

    if is_ragged:
        position = lengths[:, None] + jnp.arange(-history, 0, dtype=jnp.int32)[None]
        new = _rows(inputs, starts[:, None] + position).astype(pool.dtype)
        latest = jnp.where((position >= 0)[..., None], new, _advance(states, lengths))
    else:
        latest = jnp.concatenate([states, inputs[:, None].astype(pool.dtype)], 1)[:, 1:]
    written = jnp.where(is_active, slots, capacity)
    return [*outputs, pool.at[written].set(latest, mode="drop")]


def with_parts_apart(op: Update, arrays: Arrays) -> list[jax.Array]:
    y, pool = bind_by_role(update_p, dataclasses.replace(op, parts=WHOLE), arrays)
    return [*op.parts.finish(y), pool]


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
        return [*op.parts.types(arrays["x"], arrays["kernel"].shape[-1]), arrays["pool"]]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Update) -> list[jax.Array]:
        _require_xla(op, "vmap")
        return self.batch_expansion(args, dims, op)


update_p = UpdateOperation("update", "update")
update_p.define(define_update, _jvp)
