"""Pooling in JAX operations, on values of shape ``(*batch, *spatial, groups, channels)``."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.compat import MAXIMUM_DROPS_NAN
from jax_rrconv._src.core.slices import SHORT_WINDOW, pad_axes
from jax_rrconv._src.core.spec import Shape, accumulator
from jax_rrconv._src.core.window import Pool, Window

# A winner is one byte.
_MOST_POSITIONS = 256


def _pad(values: jax.Array, widths: list[tuple[int, int]]) -> jax.Array:
    """Pads the spatial axes with zeros, or crops them."""
    if not np.any(widths):
        return values
    return pad_axes(values, values.ndim - 2 - len(widths), [(*pair, 0) for pair in widths])


def combine_taps(
    combine: Callable[..., Any], window: Window, values: jax.Array, first_axis: int
) -> jax.Array:
    """The maximum or the union of each window's unsigned integers. The padding holds zeros."""
    spatial, zero = slice(first_axis, first_axis + window.rank), np.zeros((), values.dtype)
    if 0 in window.out_shape:
        shape = list(values.shape)
        shape[spatial] = window.out_shape
        return jnp.zeros(shape, values.dtype)
    values = pad_axes(values, first_axis, [(*pair, 0) for pair in window.padding])
    # One axis at a time costs the sum of the window's sizes, not their product.
    for axis, along in enumerate(zip(window.shape, window.strides, window.dilation, strict=True)):
        shape, steps, dilation = (
            [value if i == first_axis + axis else 1 for i in range(values.ndim)] for value in along
        )
        values = lax.reduce_window(
            values, zero, combine, shape, steps, "VALID", window_dilation=dilation
        )
    return values


def reduce_windows(pool: Pool, z: jax.Array) -> jax.Array:
    """Any pool, by ``lax.reduce_window``."""
    window, batch = pool.window, z.shape[: -2 - pool.window.rank]
    if 0 in window.out_shape:
        return jnp.zeros(batch + window.out_shape + z.shape[-2:], z.dtype)
    values = _pad(z, [(min(low, 0), min(high, 0)) for low, high in window.padding])
    padding = [(max(low, 0), max(high, 0)) for low, high in window.padding]

    every = range(window.rank)

    def reduce(
        values: jax.Array, identity: float, operation: Any, axes: Sequence[int] = every
    ) -> jax.Array:
        def along(sizes: Sequence[Any], other: Any) -> list[Any]:
            spatial = (size if axis in axes else other for axis, size in enumerate(sizes))
            return [*[other] * len(batch), *spatial, other, other]

        geometry = along(window.shape, 1), along(window.strides, 1), along(padding, (0, 0))
        return lax.reduce_window(values, np.array(identity, values.dtype), operation, *geometry)

    if pool.kind == "avg":
        sums = values.astype(accumulator(z.dtype))
        # One axis at a time takes more passes, but far fewer additions for a large window.
        for axes in [every] if window.taps <= SHORT_WINDOW else [[axis] for axis in every]:
            sums = reduce(sums, 0, lax.add, axes)
        return (sums / window.taps).astype(z.dtype)
    maxima = reduce(values, -np.inf, lax.max)
    if not MAXIMUM_DROPS_NAN:
        return maxima
    has_nan = lax.platform_dependent(
        cpu=lambda: reduce(jnp.isnan(values), False, lax.bitwise_or),
        default=lambda: jnp.zeros_like(maxima, bool),
    )
    return jnp.where(has_nan, np.nan, maxima)


@dataclasses.dataclass(frozen=True)
class DisjointWindows:
    """Windows that do not overlap, each at the start of a tile as large as the stride.

    A reshape then splits each spatial axis into tiles and positions in a tile, so the transposes of
    `select` and `average` are elementwise, and XLA makes each a single pass.
    """

    window: Window

    @staticmethod
    def of(pool: Pool) -> "DisjointWindows | None":
        """None unless the windows are disjoint, each holds a value, and a winner fits its byte."""
        w = pool.window
        has_winners = pool.kind == "avg" or w.taps <= _MOST_POSITIONS
        fits = not pool.overlaps and w.always_reaches_input and has_winners
        return DisjointWindows(w) if fits else None

    @property
    def _shape(self) -> Shape:
        w = self.window
        axes = zip(w.out_shape, w.shape, w.strides, strict=True)
        return tuple(stride if count > 1 else taps for count, taps, stride in axes)

    @property
    def _axes(self) -> tuple[int, ...]:
        """The axes within a tile, after `_split`."""
        return tuple(range(-1 - 2 * self.window.rank, -2, 2))

    def _split(self, z: jax.Array) -> jax.Array:
        w = self.window
        sizes = list(zip(w.out_shape, self._shape, strict=True))
        widths = [
            (low, count * tile - size - low)
            for (count, tile), size, (low, _) in zip(sizes, w.in_shape, w.padding, strict=True)
        ]
        spatial = [size for pair in sizes for size in pair]
        return _pad(z, widths).reshape(*z.shape[: -2 - w.rank], *spatial, *z.shape[-2:])

    def _positions(self, shape: Shape) -> jax.Array:
        """Each split value's row-major position in its window, or -1 between windows."""
        positions = jnp.zeros(shape, jnp.int32)
        gaps = self._shape != self.window.shape
        for axis, taps in zip(self._axes, self.window.shape, strict=True):
            index = lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)
            moved = positions * taps + index
            positions = jnp.where((index < taps) & (positions >= 0), moved, -1) if gaps else moved
        return positions

    def _sum(self, keep: jax.Array, tiles: jax.Array) -> jax.Array:
        return jnp.where(keep, tiles, 0).sum(self._axes, dtype=tiles.dtype)

    def maxima(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each window's maximum, and the first position that holds it or a NaN.

        One reduction finds both. XLA may compute ``z`` anew, with other roundings, for each of its
        uses, so a search for a maximum that was found earlier could find nothing.
        """
        tiles = self._split(z)
        positions = self._positions(tiles.shape)
        present = self._split(jnp.ones(z.shape, bool)) & (positions >= 0)
        nothing = np.array(-np.inf, z.dtype), np.int32(_MOST_POSITIONS)

        def better(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            is_tie = (a[0] == b[0]) | (jnp.isnan(a[0]) & jnp.isnan(b[0]))
            first = jnp.where(is_tie, a[1] < b[1], (a[0] > b[0]) | jnp.isnan(a[0]))
            return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])

        entries = jnp.where(present, tiles, nothing[0]), jnp.where(present, positions, nothing[1])
        maxima, winners = lax.reduce(entries, nothing, better, [tiles.ndim + a for a in self._axes])
        return maxima, winners.astype(jnp.uint8)

    def select(self, z: jax.Array, winners: jax.Array) -> jax.Array:
        tiles = self._split(z)
        chosen = jnp.expand_dims(winners, self._axes).astype(jnp.int32)
        return self._sum(self._positions(tiles.shape) == chosen, tiles)

    def average(self, z: jax.Array) -> jax.Array:
        tiles = self._split(z.astype(accumulator(z.dtype)))
        sums = self._sum(self._positions(tiles.shape) >= 0, tiles)
        return (sums / self.window.taps).astype(z.dtype)
