"""Padding that holds values: copies of the input, or the edges of the neighbouring shards.

No back end knows of either. A `Border` joins them to the input, and the call runs on the result.
"""

import dataclasses
from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.window import Window

# The mesh axes that split a spatial axis, major first. None do if it is empty.
MeshAxes = tuple[Hashable, ...]


def _pad_with_periods(array: jax.Array, axis: int, pair: tuple[int, int], mode: str) -> jax.Array:
    """``jnp.pad`` would write out one operation for each period."""
    size, period = array.shape[axis], array
    if mode != "wrap":
        ends = (1, max(size - 1, 1)) if mode == "reflect" else (0, size)
        mirror = jnp.flip(lax.slice_in_dim(array, *ends, axis=axis), axis)
        period = jnp.concatenate([array, mirror], axis)
    start, length = -pair[0] % period.shape[axis], sum(pair) + size
    count = -(-(start + length) // period.shape[axis])
    periods = jnp.tile(period, [count if i == axis else 1 for i in range(array.ndim)])
    return lax.slice_in_dim(periods, start, start + length, axis=axis)


def _pad(array: jax.Array, axis: int, pair: tuple[int, int], mode: str) -> jax.Array:
    if mode != "edge" and max(pair) >= array.shape[axis]:
        return _pad_with_periods(array, axis, pair, mode)
    if mode != "edge":
        widths = [pair if i == axis else (0, 0) for i in range(array.ndim)]
        return jnp.pad(array, widths, mode)
    # jnp.pad would slice the ends off every axis, which moves data between the shards of a batch.
    low, high = (
        lax.index_in_dim(array, end, axis).repeat(count, axis)
        for end, count in zip((0, -1), pair, strict=True)
    )
    return jnp.concatenate([low, array, high], axis)


def gather_copies(array: jax.Array, axis: int, pair: tuple[int, int], mode: str) -> jax.Array:
    """As `_pad`, whose concatenation takes a GPU up to seven times as long.

    But XLA cannot split this along the axis, and its transpose adds up in no fixed order.
    """
    at, size = jnp.arange(sum(pair) + array.shape[axis]) - pair[0], jnp.asarray(array.shape[axis])
    if mode == "wrap":
        at %= size
    elif mode != "edge":
        period = jnp.maximum(2 * size - 2 * (mode == "reflect"), 1)
        at = jnp.minimum(at % period, period - (mode == "symmetric") - at % period)
    return jnp.take(array, at, axis, mode="clip")


def _send(piece: jax.Array, names: MeshAxes, pairs: list[tuple[int, int]]) -> jax.Array:
    """``lax.ppermute``, which numbers the shards in the mesh's order of the names, not in ours."""
    order = np.argsort([jax.sharding.get_abstract_mesh().axis_names.index(name) for name in names])
    sizes = [lax.axis_size(names[i]) for i in order]
    numbers = np.arange(lax.axis_size(names)).reshape(sizes).transpose(*np.argsort(order)).ravel()
    return lax.ppermute(piece, tuple(names[i] for i in order), numbers[np.array(pairs)].tolist())


def neighbours(
    shard: jax.Array, axis: int, width: int, side: int, wraps: bool, names: MeshAxes
) -> list[jax.Array]:
    """The ``width`` positions before (side -1) or after (+1) a shard, in pieces and in order.

    Past the ends of an axis that does not wrap they are zeros.
    """
    count, size, pieces = lax.axis_size(names), shard.shape[axis], []
    for hops, begin in enumerate(range(0, width, size), 1):
        length = min(size, width - begin)
        start = size - length if side < 0 else 0
        senders = [(i + side * hops, i) for i in range(count)]
        pairs = [(i % count, to) for i, to in senders if wraps or 0 <= i < count]
        piece = lax.slice_in_dim(shard, start, start + length, axis=axis)
        pieces.append(_send(piece, names, pairs) if pairs else jnp.zeros_like(piece))
    return pieces[::side]


def _exchange(
    shard: jax.Array, axis: int, pair: tuple[int, int], mode: str, names: MeshAxes
) -> jax.Array:
    """A shard with its halos: what `_pad` of the whole array has around it."""
    size, (low, high) = shard.shape[axis], pair
    mirrors = mode in ("reflect", "symmetric", "edge")
    if mirrors and max(pair) > size - (mode == "reflect"):
        # The copies then come from several shards, in an order that differs between them.
        whole = _pad(lax.all_gather(shard, names, axis=axis, tiled=True), axis, pair, mode)
        start = lax.axis_index(names) * size
        return lax.dynamic_slice_in_dim(whole, start, low + size + high, axis)
    before = neighbours(shard, axis, low, -1, mode == "wrap", names)
    after = neighbours(shard, axis, high, 1, mode == "wrap", names)
    if mirrors:
        own, index = _pad(shard, axis, pair, mode), lax.axis_index(names)
        part = partial(lax.slice_in_dim, own, axis=axis)
        is_last = index == lax.axis_size(names) - 1
        before = [jnp.where(index == 0, part(0, low), halo) for halo in before]
        after = [jnp.where(is_last, part(low + size, None), halo) for halo in after]
    return jnp.concatenate([*before, shard, *after], axis)


@dataclasses.dataclass(frozen=True)
class Border:
    """What must be joined to the input of a window before a back end can run it.

    With ``mesh_axes`` the window is a shard's, and its split axes must line up.
    """

    window: Window
    mesh_axes: tuple[MeshAxes, ...] = ()

    def _names(self, axis: int) -> MeshAxes:
        return self.mesh_axes[axis] if self.mesh_axes else ()

    def amounts(self, axis: int) -> tuple[int, int]:
        """How many positions it joins to each end."""
        w = self.window
        low, high = w.padding[axis]
        if self._names(axis):
            high = w.extent[axis] - w.strides[axis] - low  # no further than the last window reads
        elif w.mode(axis) == "zeros":
            return 0, 0
        return max(low, 0), max(high, 0)  # a negative amount crops, whatever the mode

    def fill(self, array: jax.Array, first_axis: int, gathers: bool = False) -> jax.Array:
        """Joins the border to an array whose spatial axes start at ``first_axis``."""
        for axis in range(self.window.rank):
            pair, mode, names = self.amounts(axis), self.window.mode(axis), self._names(axis)
            if any(pair) and names:
                array = _exchange(array, first_axis + axis, pair, mode, names)
            elif any(pair):
                array = (gather_copies if gathers else _pad)(array, first_axis + axis, pair, mode)
        return array

    @property
    def remaining(self) -> Window:
        """The same window on a filled array."""
        w = self.window
        axes = list(zip(w.in_shape, w.padding, map(self.amounts, range(w.rank)), strict=True))
        return dataclasses.replace(
            w,
            in_shape=tuple(size + sum(filled) for size, _, filled in axes),
            padding=tuple((pair[0] - filled[0], pair[1] - filled[1]) for _, pair, filled in axes),
            modes=(),
        )
