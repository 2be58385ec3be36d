"""Matrix products: dense layers, attention, and whatever else `dot_general` can say."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.core.attention import mix, scores
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import conform, laid_out, stacked
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.sizes import varying_axes
from jax_rrconv._src.transforms.statistics import reduced
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Place,
    Value,
    data_shape,
    expanded,
    from_grid,
    is_float,
    masked,
    places_of,
)

# A product that makes at most this many values from each one of its larger operand is cheaper
# element by element on the canvas than as a matrix product on padded items.
_MOST_GROWTH = 8


class _Product:
    """Numbers all axes of a product: those of the result, and then those that are summed."""

    def __init__(self, step: Step) -> None:
        summed, batch = step.params["dimension_numbers"]
        self.step, self.rank, self.axes, free = step, len(step.shape), [], len(batch[0])
        for side, node in enumerate(step.inputs):
            axes = {axis: i for i, axis in enumerate(batch[side])}
            axes |= {axis: self.rank + i for i, axis in enumerate(summed[side])}
            others = [axis for axis in range(len(node.shape)) if axis not in axes]
            axes |= {axis: free + i for i, axis in enumerate(others)}
            self.axes.append([axes[axis] for axis in range(len(node.shape))])
            free += len(others)
        self.shape = (*step.shape, *(step.inputs[0].shape[axis] for axis in summed[0]))

    def layout_of(self, side: int, places: list[Place]) -> Layout:
        back = {to: axis for axis, to in enumerate(self.axes[side])}
        own = tuple(place for place in places if set(place.axes) <= set(back))
        return Layout((), own).moved(self.step.inputs[side].shape, back)

    def is_summed(self, place: Place) -> bool:
        return min(place.axes) >= self.rank

    def places(self, operands: tuple[Operand, Operand]) -> list[Place] | None:
        """Those of both operands, if each is wholly inside or outside each array."""
        found: dict[tuple[int, ...], Place] = {}
        for x, axes in zip(operands, self.axes, strict=True):
            if varying_axes(x.shape) and not x.places:
                return None
            for place in places_of(x):
                found.setdefault(place.moved(axes).axes, place.moved(axes))
        arrays = [*map(set, self.axes), set(range(self.rank))]
        is_whole = lambda axes: all(axes <= array or axes.isdisjoint(array) for array in arrays)
        is_apart = sum(map(len, found)) == len(varying_axes(self.shape))
        fits = is_apart and len(found) <= 2 and all(is_whole(set(axes)) for axes in found)
        return sorted(found.values()) if fits else None


def _position_by_position(items: Items, step: Step, layout: Layout, *operands: Operand) -> Value:
    """On each row or item. Zeros stand in the padding, where they add nothing to any sum."""
    arrays = [masked(items, x.layout, x.data) if isinstance(x, Value) else x for x in operands]
    axes = [0 if isinstance(x, Value) else None for x in operands]
    return Value(masked(items, layout, jax.vmap(step.bind, axes)(*arrays)), layout)


def _by_elements(items: Items, product: _Product, place: Place, *operands: Operand) -> Value:
    """Pooling by attention, or a small matrix for each item."""
    layout, dtype = Layout(product.shape, (place,)), product.step.outputs[0].dtype
    factors = []
    for x, axes in zip(operands, product.axes, strict=True):
        data = conform(items, expanded(x, len(layout.shape), axes), layout)
        factors.append(data.astype(jnp.promote_types(dtype, jnp.float32)))
    terms, summed = Value(factors[0] * factors[1], layout), range(product.rank, len(layout.shape))
    if product.is_summed(place):
        result = reduced(items, terms, summed, "sum")
    else:
        result = Value(terms.data.sum([1 + a for a in summed]), layout.like(product.step.shape))
    return Value(result.data.astype(dtype), result.layout)


def _attention(items: Items, product: _Product, places: list[Place], *operands: Value) -> Any:
    """Each row's positions meet each other, and only those of one item count."""
    step = product.step
    layouts = [product.layout_of(side, places) for side in range(2)]
    first = int(len(layouts[1].places) == 2)  # the weights, or else the queries
    a, b = (set(product.axes[side]) for side in (first, 1 - first))
    result = set(range(product.rank))
    inner, outer = sorted(places, key=lambda place: set(place.axes) <= b, reverse=True)
    if not set(outer.axes) <= a - b or set(inner.axes) <= a & b & result:
        return None
    # All three arrays become (rows, batch, positions, positions or features).
    batch, is_mix = sorted(a & b & result), product.is_summed(inner)
    queries = sorted(a - b)
    summed, free = sorted(a & b - result), sorted(b - a)
    keys, features = (summed, free) if is_mix else (free, summed)
    if not set(inner.axes) <= set(keys):
        return None
    whole = Layout(product.shape, tuple(places))
    extents = data_shape(items, whole)[1:]
    size = lambda axes: math.prod(extents[axis] for axis in axes)

    def matrix(side: int, *groups: list[int]) -> jax.Array:
        order = [1 + product.axes[side].index(axis) for group in groups for axis in group]
        data = laid_out(items, operands[side], layouts[side]).data
        return data.transpose(0, *order).reshape(items.rows, *map(size, groups))

    def labels(place: Place, axes: list[int]) -> jax.Array:
        own = from_grid(items, whole, place, items.labels(place.grid))
        shape = [n if axis in axes else 1 for axis, n in enumerate(extents)]
        return jnp.broadcast_to(own, (items.rows, *shape)).reshape(items.rows, -1)

    left = matrix(first, batch, queries, keys if is_mix else features)
    data = (mix if is_mix else scores)(
        left, matrix(1 - first, batch, keys, features), labels(outer, queries), labels(inner, keys),
        step.params["precision"], step.outputs[0].dtype,
    )  # fmt: skip
    order = [*batch, *queries, *(features if is_mix else keys)]
    data = data.reshape(items.rows, *(extents[axis] for axis in order))
    kept = tuple(place for place in places if not product.is_summed(place))
    return Value(data.transpose(0, *(1 + np.argsort(order))), Layout(step.shape, kept))


@rule("dot_general")
def _dot(items: Items, step: Step, *operands: Operand) -> Value:
    product = _Product(step)
    places = product.places(operands) or []
    is_own = [isinstance(x, Value) for x in operands]
    layouts = [product.layout_of(side, places) for side in range(2)]
    is_everywhere = all(
        len(a.places) == len(places) for a, own in zip(layouts, is_own, strict=True) if own
    )
    if places and is_everywhere and not any(map(product.is_summed, places)):
        arrays = (
            laid_out(items, x, a) if isinstance(x, Value) else x
            for x, a in zip(operands, layouts, strict=True)
        )
        return _position_by_position(items, step, Layout(step.shape, tuple(places)), *arrays)
    if all(map(is_float, operands)):
        is_pairwise = len(places) == 2 and all(a.places for a in layouts)
        if is_pairwise and (result := _attention(items, product, places, *operands)):
            return result
        channels = lambda shape: math.prod(n for n in shape if isinstance(n, int))
        largest = max((channels(a.shape) for a in layouts if a.places), default=0)
        if len(places) == 1 and channels(product.shape) <= _MOST_GROWTH * largest:
            return _by_elements(items, product, places[0], *operands)
    arrays = (stacked(items, x) if isinstance(x, Value) else x for x in operands)
    return _position_by_position(items, step, Layout(step.shape), *arrays)
