"""Transposes, broadcasts and reshapes. Few of them move anything on the canvas."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out, per_element, take
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.sizes import Dim, Shape, Size, varying_axes
from jax_rrconv._src.transforms.values import (
    Factors,
    Layout,
    Operand,
    Place,
    Value,
    coordinate,
    data_shape,
    expanded,
    full,
    layout_for,
    places_of,
    spans_grid,
    transposed,
    with_constant_axes,
)


@rule("transpose", always=True)
def _transpose(items: Items, step: Step, x: Operand) -> Operand:
    return transposed(x, step.params["permutation"])


@rule("squeeze", always=True)
def _squeeze(items: Items, step: Step, x: Operand) -> Operand:
    return with_constant_axes(x, step.shape)


@rule("broadcast_in_dim")
def _broadcast(items: Items, step: Step, x: Operand) -> Operand:
    axes = step.params["broadcast_dimensions"]
    x = expanded(transposed(x, np.argsort(axes).tolist()), len(step.shape), sorted(axes))
    return laid_out(items, x, layout_for(items, step.shape, places_of(x)))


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


def reshaped(items: Items, x: Value, shape: Shape) -> Value:
    if 0 in shape:
        return full(items, layout_for(items, shape), np.zeros((), x.dtype))
    if (layout := _relabelled(items, x, shape)) is not None:
        for place in layout.places:
            if len(place.axes) == 1 < items.rank:
                items.merged.setdefault(shape[place.axes[0]], place.factors[0])
        return items.regridded(x, Value(x.data.reshape(data_shape(items, layout)), layout))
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


@rule("reshape", always=True)
def _reshape(items: Items, step: Step, x: Operand) -> Operand:
    if (order := step.params["dimensions"]) is not None:
        x = transposed(x, order)
    if varying_axes(x.shape):
        return reshaped(items, x, step.shape)
    return with_constant_axes(x, step.shape)
