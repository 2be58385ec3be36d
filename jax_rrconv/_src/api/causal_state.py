"""What a stream remembers from one chunk to the next."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_rrconv._src.arguments.checks import ArrayInput, as_array, names_errors
from jax_rrconv._src.arguments.explicit_meshes import entries, on_explicit_meshes
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, parse_int, parse_kernel_size
from jax_rrconv._src.arguments.stream import parse_stream

# The label of negative positions. Those of documents are at most 0.
PADDING = 1


def state_specs(state: Any) -> Any:
    """A state keeps its sharding, as the carry of a loop must."""
    return jax.tree.map(lambda leaf: PartitionSpec(*entries(leaf)), state)


def spread(array: jax.Array, like: jax.Array) -> jax.Array:
    """With the trailing axes that it needs to broadcast against a frame's pixels or channels."""
    return jnp.expand_dims(array, range(array.ndim, like.ndim))


def _sizes(name: str, value: int | Sequence[int]) -> list[Any]:
    sizes = value if isinstance(value, Sequence) else (value,)
    return [n if jax.export.is_symbolic_dim(n) else parse_int(name, n) for n in sizes]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalState:
    """The last ``history`` tokens or frames of each stream, which the next chunk's outputs read.

    At stride 1 they are ``(kernel_size - 1) * kernel_dilation``. It is a pytree whose leaves all
    start with the batch axes.

    Attributes:
        values: ``(*batch, history, *frame_shape, channels)``.
        regions: Their labels, ``(*batch, history, *frame_shape)``.
        filled: Bool, ``(*batch, history)``; false before the start of a stream.
    """

    values: jax.Array
    regions: jax.Array
    filled: jax.Array

    @classmethod
    @names_errors
    def empty(
        cls,
        batch_shape: int | Sequence[int],
        kernel_size: IntsLike,
        channels: int,
        *,
        frame_shape: int | Sequence[int] = (),
        strides: IntsLike = 1,
        padding: PaddingLike | None = None,
        transpose: bool = False,
        kernel_dilation: IntsLike = 1,
        dtype: DTypeLike = jnp.float32,
    ) -> "CausalState":
        """The state of streams that have not begun.

        ``strides``, ``padding``, ``transpose`` and ``kernel_dilation`` must be those of
        `causal_conv_step`.

        Args:
            batch_shape: The axes of ``x`` before its length, as an int or a shape such as ``()``.
            kernel_size: The window's size. With a ``frame_shape``, an int stands for every axis.
            channels: The input channels.
            frame_shape: The spatial axes of ``x`` after its length, such as a video's height and
                width.
            dtype: A float type that holds the values of ``x``.
        """
        frame, window = _sizes("frame_shape", frame_shape), parse_kernel_size(kernel_size)
        window *= 1 + len(frame) if len(window) == 1 else 1
        if len(window) != 1 + len(frame) or min(frame, default=0) < 0:
            raise ValueError(
                f"frame_shape={frame_shape!r} must have a size for each axis of "
                f"kernel_size={kernel_size!r} but the first, which is time."
            )
        stream = parse_stream(frame, window, strides, padding, "zeros", kernel_dilation, transpose)
        shape = (*_sizes("batch_shape", batch_shape), stream.history)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float type; got {jnp.dtype(dtype)}.")
        values = jnp.zeros((*shape, *frame, parse_int("channels", channels)), dtype)
        return cls(values, jnp.zeros(values.shape[:-1], int), jnp.zeros(shape, bool))

    @names_errors
    @on_explicit_meshes(lambda _, arguments: state_specs(arguments["self"]), "self", "rows")
    def reset(self, rows: ArrayInput) -> "CausalState":
        """The state with some streams begun anew. ``rows`` is bool, ``(*batch)``."""
        return reset_rows(self, "rows", rows)


def _where(rows: jax.Array, chosen: CausalState, other: CausalState) -> CausalState:
    choose = lambda a, b: jnp.where(spread(rows, b), a.astype(b.dtype), b)
    return CausalState(*map(choose, jax.tree.leaves(chosen), jax.tree.leaves(other)))


def reset_rows(state: CausalState, name: str, value: Any) -> CausalState:
    rows, batch = as_array(name, value, "bools"), state.filled.shape[:-1]
    if rows.dtype != bool:
        raise TypeError(f"{name} must hold one bool for each stream; got {rows.dtype}.")
    if rows.shape not in ((), batch):
        raise ValueError(f"{name} has shape {rows.shape}; it must be the state's batch, {batch}.")
    return _where(jnp.broadcast_to(rows, batch), jax.tree.map(jnp.zeros_like, state), state)


def frame_labels(state: CausalState) -> jax.Array:
    """Those of each frame's first pixel. Under ``positions`` they are the whole frame's."""
    return state.regions[(..., *[0] * (state.regions.ndim - state.filled.ndim))]


def follow_positions(state: CausalState, positions: jax.Array) -> tuple[CausalState, jax.Array]:
    """The state and the chunk's labels, with 0 for a row's last document and less for others.

    So labels never grow, and a later step without labels continues that document.
    """
    earlier = frame_labels(state)
    is_last = state.filled & (jnp.cumsum(state.filled[..., ::-1], -1)[..., ::-1] == 1)
    current = jnp.where(is_last, earlier, 0).sum(-1, earlier.dtype, keepdims=True)
    starts = (positions == 0).astype(earlier.dtype)
    begun = starts.sum(-1, keepdims=True)
    past = jnp.broadcast_to(spread(-begun, state.regions), state.regions.shape)
    labels = jnp.where(positions < 0, PADDING, starts.cumsum(-1) - begun)
    return CausalState(state.values, past, state.filled & (earlier == current)), labels


def with_first_frame(state: CausalState, given: CausalState, chunk: CausalState) -> CausalState:
    """Streams that had not begun in the ``given`` state get their first frame as their past."""
    # A last frame that is not filled but has a label was padding.
    has_begun = given.filled[..., -1] | (frame_labels(given)[..., -1] != 0)
    first = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, 1, axis=has_begun.ndim), chunk)
    return _where(~has_begun, first, state)


def advance(old: CausalState, joined: CausalState, counts: jax.Array) -> CausalState:
    """The state after each row's first ``counts`` frames of the chunk."""
    axis, history = counts.ndim, old.filled.shape[-1]
    indices = counts[..., None] + lax.broadcasted_iota(counts.dtype, old.filled.shape, axis)
    take = lambda rows: jnp.take_along_axis(rows, spread(indices, rows), axis, mode="clip")
    return _where(counts > 0, jax.tree.map(take, joined), old) if history else old
