"""Lays items of different sizes on a canvas, and takes them off again."""

from typing import Any

import numpy as np

from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.core.placement import place


def _window(packed: Packed, origin: Any, size: Any, ndim: int) -> tuple[Any, ...]:
    index = [slice(None)] * ndim
    for axis, start, n in zip(packed.spatial_axes, origin[1:], size, strict=True):
        index[axis] = slice(start, start + n)
    return origin[0], *index


def pack(
    items: Any,
    shape: Any = None,
    *,
    max_items: Any = None,
    align: Any = 1,
    gap: Any = 0,
    multiple_of: Any = 1,
    spatial_axes: Any = None,
    like: Any = None,
) -> Packed:
    """Lays items on a canvas."""
    items = [np.asarray(item) for item in items]
    if like is not None:
        shape, max_items = like.regions.shape, len(like.valid)
        align, gap, multiple_of = like.align, like.gap, like.multiple_of
    rank, count = len(shape) - 1, len(items)
    axes = tuple(spatial_axes or range(rank))
    align, gap, multiple_of = (
        tuple(np.broadcast_to(n, rank).tolist()) for n in (align, gap, multiple_of)
    )
    sizes = np.zeros((max_items or count, rank), np.int32)
    sizes[:count] = [[item.shape[axis] for axis in axes] for item in items]
    origins = np.zeros((len(sizes), 1 + rank), np.int32)
    cells = -(-(sizes[:count] + gap) // align)
    origins[:count] = place(cells, (shape[0], *np.array(shape[1:]) // align)) * (1, *align)
    if (origins < 0).any():
        raise ValueError("the items do not fit.")
    full = list(items[0].shape)
    for axis, n in zip(axes, shape[1:], strict=True):
        full[axis] = n
    values, regions = np.zeros((shape[0], *full), items[0].dtype), np.full(shape, -1, np.int32)
    valid = np.arange(len(sizes)) < count
    packed = Packed(values, regions, sizes, valid, origins, axes, align, gap, multiple_of)
    for i, item in enumerate(items):
        values[_window(packed, origins[i], sizes[i], item.ndim)] = item
        regions[origins[i, 0], *map(slice, origins[i, 1:], origins[i, 1:] + sizes[i])] = i
    return packed


def unpack(packed: Packed) -> list[Any]:
    """The items of a canvas."""
    values, valid = np.asarray(packed.values), np.asarray(packed.valid)
    places = zip(np.asarray(packed.origins)[valid], np.asarray(packed.sizes)[valid], strict=True)
    return [values[_window(packed, origin, size, values.ndim - 1)] for origin, size in places]
