"""Lays items of different sizes on a canvas, and takes them off again."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_rrconv._src.arguments.checks import ArrayInput, known_values, names_errors
from jax_rrconv._src.arguments.geometry import IntsLike
from jax_rrconv._src.arguments.items import Canvas, ItemType, as_items, known_places, parse_count
from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.core.placement import SLIVER_COST, place, rows_needed
from jax_rrconv._src.core.spec import Shape


def _windows(axes: Shape, origins: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """For each item, its index into a canvas on whose rows these axes vary."""
    for (row, *starts), size in zip(origins.tolist(), sizes.tolist(), strict=True):
        index = [slice(None)] * (axes[-1] + 1)
        for axis, start, side in zip(axes, starts, size, strict=True):
            index[axis] = slice(start, start + side)
        yield row, *index


def _values(
    items: Sequence[np.ndarray],
    kind: ItemType,
    shape: Shape,
    origins: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    values = np.zeros((shape[0], *kind.shape_at(shape[1:])), kind.dtype)
    for window, item in zip(_windows(kind.spatial_axes, origins, sizes), items, strict=True):
        values[window] = item
    return values


def _lay_out(
    items: Sequence[np.ndarray],
    kind: ItemType,
    canvas: Canvas,
    origins: np.ndarray,
    extents: np.ndarray,
    max_items: int,
) -> Packed:
    sizes = extents - canvas.gap
    regions = np.full(canvas.shape, -1, np.int32)
    for index, window in enumerate(_windows(tuple(range(canvas.rank)), origins, sizes)):
        regions[window] = index
    return Packed(
        values=_values(items, kind, canvas.shape, origins, sizes),
        regions=regions,
        sizes=_in_slots(sizes, max_items, 0),
        valid=np.arange(max_items) < len(items),
        origins=_in_slots(origins, max_items, 0),
        spatial_axes=kind.spatial_axes,
        align=canvas.align,
        gap=canvas.gap,
        multiple_of=canvas.multiple_of,
    )


def _in_slots(entries: np.ndarray, max_items: int, unused: int) -> np.ndarray:
    slots = np.full((max_items, *entries.shape[1:]), unused, np.int32)
    slots[: len(entries)] = entries
    return slots


def _place_all(extents: np.ndarray, canvas: Canvas) -> np.ndarray:
    """Origins for every item. Each row begins with the largest that is left."""
    volumes = extents.prod(1, dtype=float)
    order = np.argsort(-volumes, kind="stable")
    for sliver_cost in (0, SLIVER_COST):
        origins = place(extents[order], canvas.shape, canvas.align, len(order), sliver_cost)
        if (origins >= 0).all():
            return origins[np.argsort(order)]
    rows = rows_needed(extents[order], canvas.shape[1:], canvas.align, 0)
    raise ValueError(
        f"the {len(order)} items do not fit in shape={canvas.shape}, of which they would cover "
        f"{volumes.sum() / math.prod(canvas.shape):.0%}, with align={canvas.align} and "
        f"gap={canvas.gap}. They fit in {rows} such rows; or use pack_batches."
    )


def _pack_like(items: list[np.ndarray], like: Packed, spatial_axes: IntsLike | None) -> Packed:
    slots, origins, sizes = known_places("like", like)
    if len(items) == len(like.valid):
        items = [items[slot] for slot in slots]
    if len(items) != len(slots):
        raise ValueError(f"there are {len(items)} items, but like holds {len(slots)}.")
    if spatial_axes is None and items[0].ndim == like.values.ndim - 1:
        spatial_axes = like.spatial_axes
    kind = ItemType.of(items[0], spatial_axes, len(like.spatial_axes))
    for index, (item, size) in enumerate(zip(items, map(tuple, sizes.tolist()), strict=True)):
        if kind.size_of(index, item) != size:
            raise ValueError(
                f"item {index} has shape {item.shape}, but along spatial_axes={kind.spatial_axes} "
                f"it must have the size of its place in like, {size}."
            )
    values = _values(items, kind, like.regions.shape, origins, sizes)
    return dataclasses.replace(like, values=values, spatial_axes=kind.spatial_axes)


@names_errors
def pack(
    items: Iterable[ArrayInput],
    shape: Sequence[int] | None = None,
    *,
    max_items: int | None = None,
    align: IntsLike = 1,
    gap: IntsLike = 0,
    multiple_of: IntsLike = 1,
    spatial_axes: IntsLike | None = None,
    like: Packed | None = None,
) -> Packed:
    """Lays items of different sizes on one canvas, on the host. Nothing is dropped or cropped.

    ``align``, ``gap`` and ``multiple_of`` are each an int, or one for each spatial axis. If a model
    needs other values, `per_item` raises an error that gives them.

    Args:
        items: NumPy or JAX arrays of one type, which differ only along the spatial axes.
        shape: ``(rows, *spatial)``, with one to three spatial axes.
        max_items: The number of slots, by default that of the items. Keep it fixed, so that one
            compiled program serves every batch.
        align: Items start at multiples of this. A model needs its total stride.
        gap: The free positions after each item, for a model that makes its input longer.
        multiple_of: A promise, which is checked, that this divides every size. A U-Net's skip
            connections need one.
        spatial_axes: The axes of an item that vary, by default the leading ones. ``(1, 2)`` suits
            ``(channels, height, width)``.
        like: A `Packed` whose places to use, in place of ``shape`` and the options that follow it,
            as for segmentation targets. There is an item for each of its items, or of its slots.
            Those with as many axes as its own have its ``spatial_axes`` by default.

    Returns:
        A `Packed` of NumPy arrays.

    Raises:
        ValueError: If the items do not fit. The message says how many rows they need.
    """
    arrays = list(as_items(items))
    if not arrays:
        raise ValueError("items is empty; a canvas takes its type and channels from the first.")
    if like is not None:
        options = (shape, None), (max_items, None), (align, 1), (gap, 0), (multiple_of, 1)
        if not all(np.array_equal(given, default) for given, default in options):  # type: ignore[arg-type]
            raise ValueError("like sets shape, max_items, align, gap and multiple_of; pass none.")
        return _pack_like(arrays, like, spatial_axes)
    canvas = Canvas.parse(shape, align, gap, multiple_of)
    max_items = len(arrays) if max_items is None else parse_count("max_items", max_items)
    if len(arrays) > max_items:
        raise ValueError(f"there are {len(arrays)} items, more than max_items={max_items}.")
    kind = ItemType.of(arrays[0], spatial_axes, canvas.rank)
    extents = np.array([canvas.extent_of(i, kind.size_of(i, x)) for i, x in enumerate(arrays)])
    return _lay_out(arrays, kind, canvas, _place_all(extents, canvas), extents, max_items)


def _batches(
    items: Iterator[np.ndarray], canvas: Canvas, spatial_axes: Any, max_items: int, lookahead: int
) -> Iterator[tuple[Packed, np.ndarray]]:
    first = next(items, None)
    if first is None:
        return
    kind = ItemType.of(first, spatial_axes, canvas.rank)
    stream = (
        (index, item, canvas.extent_of(index, kind.size_of(index, item)))
        for index, item in enumerate(itertools.chain([first], items))
    )
    waiting: list[tuple[int, np.ndarray, Shape]] = []
    while waiting := [*waiting, *itertools.islice(stream, lookahead - len(waiting))]:
        extents = np.array([extent for _, _, extent in waiting])
        origins = place(extents, canvas.shape, canvas.align, max_items, SLIVER_COST)
        placed = origins[:, 0] >= 0
        indices, arrays, _ = zip(*itertools.compress(waiting, placed), strict=True)
        waiting = list(itertools.compress(waiting, ~placed))
        packed = _lay_out(arrays, kind, canvas, origins[placed], extents[placed], max_items)
        yield packed, _in_slots(np.array(indices), max_items, -1)


@names_errors
def pack_batches(
    items: Iterable[ArrayInput],
    shape: Sequence[int],
    *,
    max_items: int,
    align: IntsLike = 1,
    gap: IntsLike = 0,
    multiple_of: IntsLike = 1,
    spatial_axes: IntsLike | None = None,
    lookahead: int | None = None,
) -> Iterator[tuple[Packed, np.ndarray]]:
    """Packs a stream of items into batches that all have one shape. Each item is in just one.

    To fill the rows, it chooses among the next ``lookahead`` items. Each row begins with the one
    that has waited longest.

    Args:
        items: Any iterable, even an endless one, of arrays as in `pack`.
        shape: As in `pack`.
        max_items: The number of slots in a batch. Too few leave the rows partly empty.
        align: As in `pack`.
        gap: As in `pack`.
        multiple_of: As in `pack`.
        spatial_axes: As in `pack`.
        lookahead: How many items to hold at a time, by default ``4 * max_items``.

    Yields:
        A `Packed`, and int32 ``indices`` of shape ``(max_items,)``: each item's position in the
        stream, in increasing order, then -1 for the unused slots. So ``targets[indices]`` has an
        entry for each slot.
    """
    canvas = Canvas.parse(shape, align, gap, multiple_of)
    max_items = parse_count("max_items", max_items)
    lookahead = 4 * max_items if lookahead is None else parse_count("lookahead", lookahead)
    return _batches(as_items(items), canvas, spatial_axes, max_items, lookahead)


@names_errors
def unpack(packed: Packed) -> list[Any]:
    """The items of a `Packed`, such as a result of `per_item`, in the order that they were given.

    Args:
        packed: Its sizes must be known, so call this outside ``jit``.

    Returns:
        NumPy arrays, which are views of the canvas; or JAX arrays, if its values are traced.
    """
    _, origins, sizes = known_places("packed", packed)
    on_host = known_values(packed.values)
    values = packed.values if on_host is None else on_host
    return [values[window] for window in _windows(packed.spatial_axes, origins, sizes)]
