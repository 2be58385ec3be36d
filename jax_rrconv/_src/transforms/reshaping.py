"""Reshapes of arrays with varying axes.

Most leave the data as it is. A constant that joins or leaves the end of a varying axis gives a
finer or a coarser grid, and any other merging is noted in the factors of the value's place.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import per_element, take
from jax_rrconv._src.transforms.sizes import Dim, Shape, Size, varying_axes
from jax_rrconv._src.transforms.values import (
    Factors,
    Layout,
    Place,
    Value,
    coordinate,
    data_shape,
    full,
    labels,
    layout_for,
    spans_grid,
)


def _runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that have the same elements before and after a reshape."""
    ins, outs = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    while ins:
        lengths = ((i, j) for i in range(1, len(ins) + 1) for j in range(1, len(outs) + 1))
        size = lambda shape, axes: math.prod(shape[axis] for axis in axes)
        i, j = next((i, j) for i, j in lengths if size(old, ins[:i]) == size(new, outs[:j]))
        yield ins[:i], outs[:j]
        ins, outs = ins[i:], outs[j:]


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """If it is exact for all sizes."""
    scope = next((x.scope for x in (a, b) if isinstance(x, Size)), None)
    quotient = scope.apply("//", a, b) if scope else a // b
    return quotient if quotient * b == a else None


def _regroup(items: Items, factors: list[Dim], sizes: list[Dim]) -> list[Factors] | None:
    """Deals a run's factors to its new axes, from the last. None if they cannot be dealt."""
    groups: list[Factors] = []
    for size in reversed(sizes):
        group: list[Dim] = []
        while size != 1:
            last = factors.pop()
            if (rest := _quotient(size, last)) is None:
                # Only a constant can be split off the end of a factor.
                part = size if isinstance(last, Size) else _common_divisor(items, size, last)
                if isinstance(part, Size) or part == 1 or (left := _quotient(last, part)) is None:
                    return None
                factors.append(left)
                last, rest = part, size // part
            if group and not isinstance(group[0], Size):
                last *= group.pop(0)  # a size and a constant after it are a size on a finer grid
            group, size = [last, *group], rest
        groups.append(tuple(group))
    return groups[::-1]


def _common_divisor(items: Items, size: Dim, number: int) -> int:
    return math.gcd(number, *np.unique(items.scope.samples(size))[:64].tolist())


def _relabelled(items: Items, x: Value, shape: Shape) -> Layout | None:
    """The layout in which the same data is the result, if there is one."""
    factors: dict[int, Factors] = {}
    owned: dict[Place | None, list[int]] = {}
    for ins, outs in _runs(x.shape, shape):
        places = {p for p in x.places if set(p.axes).intersection(ins)}
        if not any(isinstance(x.shape[axis], Size) for axis in ins):
            continue
        if not x.places and (len(ins), len(outs)) != (1, 1):
            return None
        run = [f for axis in ins for f in x.layout.factors(axis)]
        groups = _regroup(items, run, [shape[axis] for axis in outs])
        if groups is None or len(places) > 1:
            return None
        factors.update(zip(outs, groups, strict=True))
        owned.setdefault(next(iter(places), None), []).extend(set(outs) & {*varying_axes(shape)})
    if not x.places:
        return Layout(shape)
    new = [Place(tuple(sorted(a)), tuple(factors[i] for i in sorted(a))) for a in owned.values()]
    old_lines = {p.grid for p in x.places if len(p.grid) < items.rank}
    is_known = lambda grid: len(grid) == items.rank or grid in old_lines
    fits = all(spans_grid(items, p.grid) and is_known(p.grid) for p in new)
    return Layout(shape, tuple(sorted(new))) if fits else None


def _within_regions(items: Items, x: Value, y: Value) -> Value:
    """A position of a coarse grid may cover several regions. What would change region is zeroed."""
    if [place.grid for place in x.places] == [place.grid for place in y.places]:
        return y
    for old, new in zip(x.places, y.places, strict=True):
        ins, outs = items.shape(old.grid), items.shape(new.grid)
        middle = lambda axis, at: ((2 * at + 1) * ins[axis] - 1) // (2 * outs[axis])  # noqa: B023
        items.follow(old.grid, new.grid, middle)
    before = jnp.broadcast_to(labels(items, x.layout), x.data.shape).reshape(y.data.shape)
    return Value(
        jnp.where(before == labels(items, y.layout), y.data, jnp.zeros((), y.dtype)), y.layout
    )


def reshaped(items: Items, x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    if 0 in shape:
        return full(items, layout_for(items, shape), np.zeros((), x.dtype))
    if (layout := _relabelled(items, x, shape)) is not None:
        for place in layout.places:
            if len(place.axes) == 1 < items.rank:
                items.merged.setdefault(shape[place.axes[0]], place.factors[0])
        y = Value(x.data.reshape(data_shape(items, layout)), layout)
        return y if items.are_boxes else _within_regions(items, x, y)
    layout = layout_for(items, shape)
    indices: dict[int, Any] = {axis: 0 for axis, size in enumerate(x.shape) if size == 1}
    whole = {}
    for ins, outs in _runs(x.shape, shape):
        if len(ins) == len(outs) == 1 and not isinstance(shape[outs[0]], Size):
            whole[ins[0]] = outs[0]
            continue
        index: Any = 0
        for axis in outs:
            index = index * per_element(items, layout, shape[axis]) + coordinate(
                items, layout, axis
            )
        for axis in reversed(ins):
            index, indices[axis] = divmod(index, per_element(items, layout, x.shape[axis]))
    return full(items, layout, take(items, x, layout, indices, whole))
