"""Moves values from one layout to another."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.sizes import Dim, Shape, Size, varying_axes
from jax_rrconv._src.transforms.statistics import spread
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    coordinate,
    extent_of,
    full,
    labels,
    layout_for,
    lookup,
    masked,
    places_of,
    transposed,
)


def may_have_gradient(data: Any) -> bool:
    return isinstance(data, jax.core.Tracer) and jnp.issubdtype(data.dtype, jnp.inexact)


def per_element(items: Items, layout: Layout, size: Dim) -> Any:
    return lookup(items, layout, items.size(size)) if isinstance(size, Size) else size


def _position(items: Items, x: Operand, axis: int, index: Any, layout: Layout) -> Any:
    """Where an index of an item's axis lies in the data of ``x``. The inverse of `coordinate`."""
    if not any(axis in place.axes for place in places_of(x)):
        return index
    position, weight, factors = 0, 1, x.layout.factors(axis)
    for i, factor in reversed(list(enumerate(factors))):
        index, part = divmod(index, per_element(items, layout, factor)) if i else (0, index)
        if isinstance(factor, Size):
            part += lookup(items, layout, items.start(factor))
        position += part * weight
        weight *= extent_of(items, factor)
    return position


def take(
    items: Items,
    x: Operand,
    layout: Layout,
    indices: Mapping[int, Any],
    whole: Mapping[int, int],
    inside: Any = True,
) -> jax.Array:
    """The general move: each element of the result names an element of its item in ``x``.

    Args:
        indices: For axes of ``x``, an index for each element of the result.
        whole: For its other axes, which do not vary, the axis of the result that each becomes.
        inside: Elements for which this is false are 0.
    """
    if places_of(x) and not items.are_boxes:
        raise NoRule("it would treat a region as a box")
    own = labels(items, layout)
    inside &= own >= 0
    positions = [_position(items, x, axis, index, layout) for axis, index in indices.items()]
    source = transposed(x, (*indices, *sorted(whole, key=whole.__getitem__)))
    if not isinstance(x, Value):
        source, positions = source[None], [0, *positions]
    elif bool(x.places) == bool(layout.places):
        source, positions = source.data[:, None], [0, *positions]
    else:
        first = lookup(items, layout, items.row) if x.places else items.owners(own)
        source, positions = source.data, [first, *positions]
    # An index past the end reads nothing, and so passes no cotangent.
    positions[0] = jnp.where(inside, positions[0], 2**30)
    kept = sorted(1 + axis for axis in whole.values())
    positions = [jnp.squeeze(p, kept) for p in jnp.broadcast_arrays(*positions)]
    zero = np.zeros((), x.dtype).item()
    read = lambda a, *at: a.at[at].get(mode="fill", fill_value=zero, wrap_negative_indices=False)
    is_batched = isinstance(x, Value) and bool(x.places) == bool(layout.places)
    found = (jax.vmap(read) if is_batched else read)(source, *positions)
    return jnp.moveaxis(found, range(-len(kept), 0), kept)


def reindexed(
    items: Items, x: Operand, layout: Layout, indices: Mapping[int, Any], inside: Any = True
) -> jax.Array:
    """`take`, where the axes that have no index are the result's own."""
    others = [axis for axis in varying_axes(x.shape) if axis not in indices]
    repeated = {axis: 0 for axis in varying_axes(layout.shape) if x.shape[axis] == 1}
    indices = {**repeated, **indices, **{axis: coordinate(items, layout, axis) for axis in others}}
    whole = {axis: axis for axis in range(len(x.shape)) if axis not in indices}
    return take(items, x, layout, indices, whole, inside)


def conform(items: Items, x: Operand, layout: Layout) -> Any:
    """The data of ``x``, to broadcast against the layout's. Its shape broadcasts likewise."""
    rank = len(layout.shape)
    if not isinstance(x, Value):
        data, is_complete = x.reshape(1, *(x.shape or (1,) * rank)), False
    else:
        x = Value(x.data.reshape(-1, *(1,) * rank), Layout((1,) * rank)) if not x.shape else x
        is_complete = varying_axes(x.shape) == varying_axes(layout.shape)
        if set(x.places) <= set(layout.places) and bool(x.places) == bool(layout.places):
            data = x.data
        elif not varying_axes(x.shape):
            data, is_complete = spread(items, x, layout), False
        else:
            return reindexed(items, x, layout, {})
    # The transpose of a broadcast is a sum, which must leave out what belongs to no item.
    return data if is_complete or not may_have_gradient(data) else masked(items, layout, data)


def laid_out(items: Items, x: Operand, layout: Layout) -> Value:
    is_ready = isinstance(x, Value) and x.layout == layout
    return x if is_ready else full(items, layout, conform(items, x, layout))


def stacked(items: Items, x: Operand) -> Value:
    return laid_out(items, x, Layout(x.shape))


def settled(items: Items, x: Operand) -> Operand:
    """Back on the canvas, if it is stacked and has a place there."""
    is_stacked = isinstance(x, Value) and not x.places
    return laid_out(items, x, layout_for(items, x.shape)) if is_stacked else x


def resized_layout(items: Items, x: Operand, shape: Shape) -> Layout:
    """For a shape like that of ``x``, in which the places whose axes have not changed stay."""
    same = (p for p in places_of(x) if all(x.shape[axis] is shape[axis] for axis in p.axes))
    return layout_for(items, shape, same)
