"""Slices and padding along varying axes.

Where all items move by the same few amounts, the result is a choice among shifted copies of the
whole data. XLA fuses those into their consumer, and their transposes need no scatter.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import conform, per_element, reindexed, resized_layout
from jax_rrconv._src.transforms.sizes import Dim, Shape, Size, replaced
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    coordinate,
    data_shape,
    full,
    labels,
)

_MOST_COPIES = 9  # beyond this, one gather is cheaper


class Span(NamedTuple):
    """Position ``i`` of a result is position ``(start + i * step) / spread`` of its source."""

    start: Dim
    step: int = 1
    spread: int = 1


class Piece(NamedTuple):
    data: Any
    inside: Any  # where it has a part of the result; elsewhere its data is arbitrary


def scale_between(source: Layout, target: Layout, axis: int) -> Any:
    """How many positions of ``source`` lie along an axis for each of ``target``, in every item.

    It is None unless the items start at corresponding positions, so that one window or one slice
    over the whole data serves them all.
    """
    if [p.axes for p in source.places] != [p.axes for p in target.places]:
        return None
    (a, *more), (b, *others) = source.factors(axis), target.factors(axis)
    if source.factors(axis) == target.factors(axis):
        return 1
    is_plain = not (more or others) and isinstance(a, Size) and isinstance(b, Size)
    return a.slope / b.slope if is_plain and len(a.axes) == 1 and a.axes == b.axes else None


def follow(items: Items, old: Layout, new: Layout, source: Callable[[int, Any], Any]) -> None:
    """Regions take their labels on a new grid from the old. ``source`` maps an axis's positions."""
    for before, after in zip(old.places, new.places, strict=True):
        axes = [next(a for a in after.axes if size in new.factors(a)) for size in after.grid]
        is_same = [a is b for a, b in zip(before.grid, after.grid, strict=True)]
        along = lambda i, at: at if is_same[i] else source(axes[i], at)  # noqa: B023
        items.follow(before.grid, after.grid, along)


def _lines_up(x: Operand, layout: Layout, spans: Mapping[int, Span]) -> bool:
    is_simple = lambda axis: isinstance(x.shape[axis], Size) and spans[axis].spread == 1
    if not all(map(is_simple, spans)):
        return False
    scales = (
        (scale_between(x.layout, layout, a), spans.get(a, Span(0))) for a in range(len(x.shape))
    )
    return not (x.places or layout.places) or all(scale == span.step for scale, span in scales)


def _copy(data: jax.Array, fill: int, spans: Mapping[int, Span], shape: Shape) -> jax.Array:
    """A slice of the data, which may reach past both ends."""
    config, steps = [(0, 0, 0)] * data.ndim, [1] * data.ndim
    for axis, (start, step, _) in spans.items():
        stop = start + (shape[1 + axis] - 1) * step + 1
        config[1 + axis], steps[1 + axis] = (-start, stop - data.shape[1 + axis], 0), step
    data = lax.pad(data, np.asarray(fill, data.dtype), config)
    return lax.slice(data, [0] * data.ndim, data.shape, steps) if max(steps) > 1 else data


def _gathered(items: Items, x: Operand, layout: Layout, spans: Mapping[int, Span]) -> Piece:
    indices, inside = {}, labels(items, layout) >= 0
    for axis, (start, step, spread) in spans.items():
        at = per_element(items, layout, start) + coordinate(items, layout, axis) * step
        indices[axis] = at // spread
        inside &= (at >= 0) & (at % spread == 0)
        inside &= indices[axis] < per_element(items, layout, x.shape[axis])
    if all(x.shape[axis] == 1 for axis in spans):
        return Piece(conform(items, x, layout), inside)
    return Piece(reindexed(items, x, layout, indices, inside), inside)


def shifted(items: Items, x: Operand, layout: Layout, spans: Mapping[int, Span]) -> list[Piece]:
    """What these spans of ``x`` give a result with this layout."""
    choices = [np.unique(items.scope.samples(span.start)).tolist() for span in spans.values()]
    if math.prod(map(len, choices)) > _MOST_COPIES or not _lines_up(x, layout, spans):
        return [_gathered(items, x, layout, spans)]
    pieces, shape = [], data_shape(items, layout)
    for starts in itertools.product(*choices):
        fixed = {axis: Span(n, spans[axis].step) for axis, n in zip(spans, starts, strict=True)}
        follow(items, x.layout, layout, lambda a, at, s=fixed: s[a].start + at * s[a].step)  # type: ignore[misc]
        own = labels(items, layout)
        inside = (_copy(labels(items, x.layout), -1, fixed, shape) == own) & (own >= 0)
        for span, start in zip(spans.values(), starts, strict=True):
            inside &= per_element(items, layout, span.start) == start
        pieces.append(Piece(_copy(x.data, 0, fixed, shape), inside))
    return pieces


def assembled(items: Items, layout: Layout, pieces: Iterable[Piece]) -> Value:
    """Of pieces that do not overlap. Unlike a chain of selections, a sum transposes in one pass."""
    terms = (
        jnp.where(inside, data, np.asarray(-0.0).astype(data.dtype)) for data, inside in pieces
    )
    return full(items, layout, functools.reduce(jnp.add, terms))


def sliced(
    items: Items, x: Operand, shape: Shape, spans: Mapping[int, Span], fill: Any = 0
) -> Operand:
    """An array of this shape, with ``fill`` beyond the ends of ``x`` and between its positions."""
    spans = {a: span for a, span in spans.items() if span != Span(0) or shape[a] != x.shape[a]}
    if not spans:
        return x
    layout = resized_layout(items, x, shape)
    pieces = shifted(items, x, layout, spans)
    outside = ~functools.reduce(jnp.logical_or, (piece.inside for piece in pieces))
    fill = conform(items, fill if hasattr(fill, "dtype") else np.asarray(fill, x.dtype), layout)
    return assembled(items, layout, [*pieces, Piece(fill, outside)])


def padded(
    items: Items, x: Operand, config: Mapping[int, tuple[Dim, Dim, int]], fill: Any = 0
) -> Operand:
    """``lax.pad``, along some axes."""
    grown = lambda size, low, high, between: low + size + (size - 1) * between + high
    shape = replaced(x.shape, {axis: grown(x.shape[axis], *c) for axis, c in config.items()})
    spans = {axis: Span(-low, 1, between + 1) for axis, (low, _, between) in config.items()}
    return sliced(items, x, shape, spans, fill)
