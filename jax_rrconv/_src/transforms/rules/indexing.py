"""Slicing, padding, joining and indexing."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import (
    conform,
    padded,
    per_element,
    reindexed,
    resized_layout,
    shifted,
    sliced,
    stacked,
    take,
)
from jax_rrconv._src.transforms.program import Step, mentions_size
from jax_rrconv._src.transforms.rules.elementwise import (
    acts_on_varying,
    along_other_axes,
)
from jax_rrconv._src.transforms.sizes import Size, replaced, varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    all_of,
    coordinate,
    expanded,
    full,
    layout_for,
    masked,
    places_of,
)


def _data(x: Operand) -> tuple[Any, int]:
    """And how many axes it has before an item's."""
    return (x.data, 1) if isinstance(x, Value) else (x, 0)


def _with_data(x: Operand, data: Any, axis: int) -> Operand:
    """After a change to the length of one axis that does not vary."""
    if not isinstance(x, Value):
        return data
    return Value(data, x.layout.like(replaced(x.shape, {axis: data.shape[1 + axis]})))


@rule("slice")
def _slice(items: Items, step: Step, x: Operand) -> Operand:
    starts, strides = step.params["start_indices"], step.params["strides"] or [1] * len(x.shape)
    for axis in sorted(range(len(x.shape)), key=lambda axis: isinstance(x.shape[axis], Size)):
        start, size, stride = starts[axis], step.shape[axis], strides[axis]
        if mentions_size([x.shape[axis], start, size]):
            x = sliced(items, x, axis, start, size, stride)
        elif size != x.shape[axis]:
            data, first = _data(x)
            stop = step.params["limit_indices"][axis]
            x = _with_data(x, lax.slice_in_dim(data, start, stop, stride, first + axis), axis)
    return x


@rule("pad")
def _pad(items: Items, step: Step, x: Operand, fill: Operand) -> Any:
    config = step.params["padding_config"]
    changed = [axis for axis, amounts in enumerate(config) if amounts != (0, 0, 0)]
    if not (acts_on_varying(x, changed) or mentions_size(config) or isinstance(fill, Value)):
        return along_other_axes(items, step, x, fill)
    for axis in changed:
        x = padded(items, x, axis, config[axis], fill)
    return x


@rule("concatenate")
def _concatenate(items: Items, step: Step, *parts: Operand) -> Any:
    axis = step.params["dimension"]
    if not any(acts_on_varying(part, [axis]) for part in parts):
        return along_other_axes(items, step, *parts)
    layout, result = resized_layout(items, parts[0], step.shape), None
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        data, inside = shifted(items, part, layout, axis, -start)
        result = jnp.where(inside, data, jnp.zeros((), data.dtype) if result is None else result)
    return full(items, layout, result)


@rule("rev")
def _reverse(items: Items, step: Step, x: Value) -> Any:
    axes = step.params["dimensions"]
    if not acts_on_varying(x, axes):
        return along_other_axes(items, step, x)
    last = lambda axis: per_element(items, x.layout, x.shape[axis]) - 1
    indices = {axis: last(axis) - coordinate(items, x.layout, axis) for axis in axes}
    return full(items, x.layout, reindexed(items, x, x.layout, indices))


def _clamped(items: Items, layout: Layout, start: Any, room: Any) -> Any:
    """As ``lax`` does, so that a slice stays inside its array."""
    return jnp.clip(start, 0, per_element(items, layout, room))


def _starts(items: Items, layout: Layout, starts: Sequence[Operand], outer: Any, inner: Any) -> Any:
    """For each axis on which the inner shape differs from the outer."""
    return {
        axis: _clamped(items, layout, conform(items, start, layout).astype(jnp.int32), a - b)
        for axis, (start, a, b) in enumerate(zip(starts, outer, inner, strict=True))
        if a != b
    }


@rule("dynamic_slice")
def _dynamic_slice(items: Items, step: Step, x: Operand, *starts: Operand) -> Operand:
    layout = resized_layout(items, x, step.shape)
    firsts = _starts(items, layout, starts, x.shape, step.shape)
    indices = {axis: first + coordinate(items, layout, axis) for axis, first in firsts.items()}
    return full(items, layout, reindexed(items, x, layout, indices))


@rule("dynamic_update_slice")
def _update(items: Items, step: Step, x: Operand, update: Operand, *starts: Operand) -> Operand:
    layout = resized_layout(items, x, step.shape)
    firsts = _starts(items, layout, starts, x.shape, update.shape)
    indices = {axis: coordinate(items, layout, axis) - first for axis, first in firsts.items()}
    ends = {axis: per_element(items, layout, update.shape[axis]) for axis in indices}
    inside = all_of((index >= 0) & (index < ends[axis]) for axis, index in indices.items())
    new = reindexed(items, update, layout, indices, inside)
    return full(items, layout, jnp.where(inside, new, conform(items, x, layout)))


@rule("gather")
def _gather(items: Items, step: Step, x: Operand, indices: Operand) -> Any:
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(len(x.shape)) if axis not in dropped)
    offsets = dict(zip(kept, numbers.offset_dims, strict=True))
    batch = [axis for axis in range(len(step.shape)) if axis not in numbers.offset_dims]
    is_whole = lambda axis: axis in offsets and sizes[axis] == x.shape[axis]
    uncut = {a: offsets[a] for a in offsets if is_whole(a) and a not in numbers.start_index_map}
    if not isinstance(indices, Value) and varying_axes(step.shape):
        sources = [uncut.get(axis) for axis in varying_axes(x.shape)]
        if sources == list(varying_axes(step.shape)):
            return along_other_axes(items, step, x, indices)

    preferred = [place.moved(batch) for place in places_of(indices) if max(place.axes) < len(batch)]
    preferred += [place.moved(uncut) for place in places_of(x) if set(place.axes) <= set(uncut)]
    layout = layout_for(items, step.shape, preferred)
    whole = {axis: to for axis, to in uncut.items() if not isinstance(x.shape[axis], Size)}
    at = {a: coordinate(items, layout, to) for a, to in offsets.items() if a not in whole}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    at |= {axis: coordinate(items, layout, batch[i]) for axis, i in pairs}
    at |= {axis: 0 for axis in numbers.collapsed_slice_dims}
    columns = expanded(indices, len(step.shape) + 1, [*batch, len(step.shape)])
    inside: Any = True
    for i, axis in enumerate(numbers.start_index_map):
        column = _data(columns)[0][..., i]
        if isinstance(columns, Value):
            column = Value(column, columns.layout.like(columns.shape[:-1]))
        start = conform(items, column, layout).astype(jnp.int32)
        clamped = _clamped(items, layout, start, x.shape[axis] - sizes[axis])
        at[axis], inside = at[axis] + clamped, inside & (clamped == start)
    if step.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return full(items, layout, take(items, x, layout, at, whole))
    found = take(items, x, layout, at, whole, inside)
    return full(
        items, layout, jnp.where(inside, found, jnp.asarray(step.params["fill_value"], x.dtype))
    )


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(items: Items, step: Step, x: Operand, indices: Operand, updates: Operand) -> Any:
    numbers = step.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(len(x.shape)) if axis not in dropped)
    windows = dict(zip(kept, numbers.update_window_dims, strict=True))
    indexed = numbers.scatter_dims_to_operand_dims
    for axis, source in windows.items():
        size = updates.shape[source]
        if isinstance(size, Size) and (size is not x.shape[axis] or axis in indexed):
            raise NoRule("it writes to a part of an axis that varies; use jnp.where")
        if axis in indexed and size != 1 and isinstance(x.shape[axis], Size):
            raise NoRule("it writes windows along an axis that varies; use jnp.where")
    if not isinstance(indices, Value) and set(varying_axes(x.shape)) <= set(windows) - set(indexed):
        if all(updates.shape[windows[axis]] is x.shape[axis] for axis in varying_axes(x.shape)):
            return along_other_axes(items, step, x, indices, updates)
    x, indices, updates = (stacked(items, operand) for operand in (x, indices, updates))
    at = indices.data.astype(jnp.int32)
    if step.params["mode"] == lax.GatherScatterMode.CLIP:
        rooms = [x.shape[a] - (updates.shape[windows[a]] if a in windows else 1) for a in indexed]
        ends = jnp.stack([items.size(room) for room in rooms], 1)
        at = jnp.clip(at, 0, ends.reshape(items.count, *[1] * (at.ndim - 2), -1))
    # What is written past an item's end lands in its padding, and the padding writes nowhere.
    at = masked(items, indices.layout, at, -1)
    write = lambda *arrays: step.bind(
        *arrays, mode=lax.GatherScatterMode.FILL_OR_DROP, indices_are_sorted=False
    )
    result = jax.vmap(write)(x.data, at, masked(items, updates.layout, updates.data))
    return Value(masked(items, x.layout, result), x.layout)
