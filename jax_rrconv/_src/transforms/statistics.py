"""From positions to their items and back, by `region_reduce` and `region_broadcast`.

XLA cannot fuse elementwise work into our kernels, so a sum of squares would store the squares, and
a gate its broadcast. Alignment saves that. It divides a grid into *cells* that each belong to at
most one item, so XLA does the part within cells, fused, and the kernels see one value for each.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.api.statistics import region_broadcast, region_reduce
from jax_rrconv._src.core.spec import accumulator
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.sizes import varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Place,
    Value,
    data_shape,
    from_grid,
    is_float,
    labels,
    transposed,
)

_MOST_IN_CELL = 16  # positions; on a GPU, XLA's sum over 8 by 8 is four times as slow


def as_positions(items: Items, x: Value, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The data as ``(rows, *these axes, channels)``, and its labels."""
    x = transposed(x, [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)])
    outer, channels = x.data.shape[: 1 + len(axes)], math.prod(x.shape[len(axes) :])
    own = labels(items, x.layout)
    own = _at_most_three_axes(jnp.broadcast_to(own.reshape(own.shape[: len(outer)]), outer))
    return x.data.reshape(*own.shape, channels), own


def _at_most_three_axes(own: jax.Array) -> jax.Array:
    return own if own.ndim <= 4 else own.reshape(len(own), -1)


def _cell(items: Items, place: Place) -> list[int] | None:
    """Its sides, along the place's axes."""
    if not place.is_plain:
        return None
    most = round(_MOST_IN_CELL ** (1 / len(place.axes)))
    aligns = (items.alignment(size) for (size,) in place.factors)
    sides = [max(n for n in range(1, most + 1) if align % n == 0) for align in aligns]
    return sides if math.prod(sides) > 1 else None


def _of_cells(own: jax.Array, sides: list[int]) -> tuple[jax.Array, list[int]]:
    """Their labels, and the shape in which each axis of the positions is split at them."""
    own = lax.slice(own, [0] * own.ndim, own.shape, [1, *sides])
    return own, [len(own), *(n for pair in zip(own.shape[1:], sides, strict=True) for n in pair)]


def _by_row(items: Items, x: Value, axes: Sequence[int], kind: str) -> jax.Array:
    data, own = as_positions(items, x, axes)
    if not is_float(x):
        segments = getattr(jax.ops, f"segment_{kind}")
        data = data.reshape(len(own), own[0].size, -1).astype(
            jnp.uint8 if x.dtype == bool else x.dtype
        )
        of_row = lambda data, own: segments(data, own.ravel(), items.labels_per_row)
        return jax.vmap(of_row)(data, own)
    if kind == "sum" and len(x.places) == 1 and (sides := _cell(items, x.places[0])):
        data = jnp.where(own[..., None] >= 0, data, 0).astype(accumulator(x.dtype))
        own, split = _of_cells(own, sides)
        data = data.reshape(*split, data.shape[-1]).sum(range(2, len(split), 2))
    return region_reduce(data, own, items.labels_per_row, reduction=kind)


def reduced(items: Items, x: Value, axes: Sequence[int], kind: str) -> Value:
    """The sum, max or min of a value on the canvas, over axes that include all that vary."""
    # Ties among maxima share the gradient, so those are found in one step. Sums take two, the first
    # of which keeps the channels side by side.
    first = varying_axes(x.shape) if kind == "sum" else sorted(axes)
    others = [axis for axis in range(len(x.shape)) if axis not in first]
    result = items.by_item(_by_row(items, x, first, kind).astype(x.dtype))
    result = result.reshape(items.count, *(x.shape[axis] for axis in others))
    if second := [1 + i for i, axis in enumerate(others) if axis in axes]:
        result = lax.reduce_sum(result, second)
    return Value(result, Layout(result.shape[1:]))


def spread(items: Items, x: Value, layout: Layout) -> jax.Array:
    """Gives each position of the layout's first place its item's value, which has no varying axes.

    The caller must select the positions that belong to an item.
    """
    place, extents = layout.places[0], data_shape(items, layout)
    positions = items.rows, *(extents[1 + axis] for axis in place.axes)
    own = from_grid(items, layout, place, items.labels(place.grid)).reshape(positions)
    if sides := _cell(items, place):
        own, split = _of_cells(own, sides)
    table, at = items.by_row(x.data.reshape(items.count, -1)), _at_most_three_axes(own)
    data: Any = (
        region_broadcast(table, at) if is_float(x) else jax.vmap(lambda t, i: t[i])(table, at)
    )
    if sides:
        data = lax.broadcast_in_dim(
            data, (*split, table.shape[-1]), (0, *range(1, len(split) + 1, 2))
        )
    others = [axis for axis in range(len(x.shape)) if axis not in place.axes]
    data = data.reshape(*positions, *(x.shape[axis] for axis in others))
    return data.transpose(0, *(1 + np.argsort([*place.axes, *others])))
