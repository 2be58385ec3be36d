"""Reading and writing at indices that are known only when the program runs."""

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
    laid_out,
    per_element,
    reindexed,
    resized_layout,
    stacked,
    take,
)
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.rules.elementwise import along_other_axes
from jax_rrconv._src.transforms.sizes import Shape, Size, varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    coordinate,
    data_of,
    expanded,
    full,
    is_float,
    layout_for,
    masked,
    places_of,
)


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
    inside: Any = True
    for axis, index in indices.items():
        inside &= (index >= 0) & (index < per_element(items, layout, update.shape[axis]))
    new = reindexed(items, update, layout, indices, inside)
    return full(items, layout, jnp.where(inside, new, conform(items, x, layout)))


def _windows(numbers: lax.GatherDimensionNumbers, x: Operand) -> dict[int, int]:
    """For each axis of ``x`` that the slices keep, the axis that it becomes."""
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(len(x.shape)) if axis not in dropped)
    return dict(zip(kept, numbers.offset_dims, strict=True))


def _uncut(windows: dict[int, int], numbers: Any, sizes: Any, x: Operand) -> dict[int, int]:
    """Those that each slice has whole."""
    is_whole = lambda axis: sizes[axis] == x.shape[axis] and axis not in numbers.start_index_map
    return {axis: to for axis, to in windows.items() if is_whole(axis)}


def _passes_over(numbers: Any, sizes: Any, x: Operand, indices: Operand, slices: Shape) -> bool:
    """Whether the varying axes are whole in each slice, or are all batch axes of the indexing."""
    to, own = _uncut(_windows(numbers, x), numbers, sizes, x), varying_axes(x.shape)
    if isinstance(indices, Value):
        batch = [axis for axis in range(len(slices)) if axis not in numbers.offset_dims]
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        to = {axis: batch[i] for axis, i in pairs}
    return bool(own) and [to.get(axis) for axis in own] == list(varying_axes(slices))


@rule("gather")
def _gather(items: Items, step: Step, x: Operand, indices: Operand) -> Any:
    numbers = step.params["dimension_numbers"]
    if _passes_over(numbers, step.params["slice_sizes"], x, indices, step.shape):
        return along_other_axes(items, step, x, indices)
    return _gathered(items, step.params, step.shape, x, indices)


def _gathered(items: Items, params: Any, shape: Shape, x: Operand, indices: Operand) -> Value:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    offsets = _windows(numbers, x)
    uncut = _uncut(offsets, numbers, sizes, x)
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    preferred = [place.moved(batch) for place in places_of(indices) if max(place.axes) < len(batch)]
    preferred += [place.moved(uncut) for place in places_of(x) if set(place.axes) <= set(uncut)]
    layout = layout_for(items, shape, preferred)
    whole = {axis: to for axis, to in uncut.items() if not isinstance(x.shape[axis], Size)}
    at = {a: coordinate(items, layout, to) for a, to in offsets.items() if a not in whole}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    at |= {axis: coordinate(items, layout, batch[i]) for axis, i in pairs}
    at |= dict.fromkeys(numbers.collapsed_slice_dims, 0)
    columns = expanded(indices, len(shape) + 1, [*batch, len(shape)])
    inside: Any = True
    for i, axis in enumerate(numbers.start_index_map):
        column = data_of(columns)[..., i]
        if isinstance(columns, Value):
            column = Value(column, columns.layout.like(columns.shape[:-1]))
        start = conform(items, column, layout).astype(jnp.int32)
        clamped = _clamped(items, layout, start, x.shape[axis] - sizes[axis])
        at[axis], inside = at[axis] + clamped, inside & (clamped == start)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return full(items, layout, take(items, x, layout, at, whole))
    found = take(items, x, layout, at, whole, inside)
    return full(items, layout, jnp.where(inside, found, jnp.asarray(params["fill_value"], x.dtype)))


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(items: Items, step: Step, x: Operand, indices: Operand, updates: Operand) -> Any:
    numbers = lax.GatherDimensionNumbers(*step.params["dimension_numbers"])
    windows, indexed = _windows(numbers, x), numbers.start_index_map
    sizes = [updates.shape[windows[a]] if a in windows else 1 for a in range(len(x.shape))]
    uncut = _uncut(windows, numbers, sizes, x)
    if _passes_over(numbers, sizes, x, indices, updates.shape):
        return along_other_axes(items, step, x, indices, updates)
    if step.name == "scatter-add" and is_float(x):  # the transpose of a gather
        is_clipped = step.params["mode"] == lax.GatherScatterMode.CLIP
        mode = step.params["mode"] if is_clipped else lax.GatherScatterMode.FILL_OR_DROP
        params = {"dimension_numbers": numbers, "slice_sizes": sizes, "mode": mode, "fill_value": 0}
        x = laid_out(items, x, layout_for(items, x.shape, places_of(x)))
        read, transpose = jax.vjp(
            lambda x: _gathered(items.inner(), params, updates.shape, x, indices), x
        )
        return Value(x.data + transpose(laid_out(items, updates, read.layout))[0].data, x.layout)
    is_cut = lambda a: (
        isinstance(sizes[a], Size) or (sizes[a] != 1 and isinstance(x.shape[a], Size))
    )
    if any(map(is_cut, set(windows) - set(uncut))):
        raise NoRule("it writes windows along an axis that varies; use jnp.where")
    x, indices, updates = (stacked(items, operand) for operand in (x, indices, updates))
    at = indices.data.astype(jnp.int32)
    if step.params["mode"] == lax.GatherScatterMode.CLIP:
        ends = jnp.stack([items.size(x.shape[axis] - sizes[axis]) for axis in indexed], 1)
        at = jnp.clip(at, 0, ends.reshape(items.count, *[1] * (at.ndim - 2), -1))
    # What is written past an item's end lands in its padding, and the padding writes nowhere.
    at = masked(items, indices.layout, at, -1)
    write = lambda *arrays: step.bind(
        *arrays, mode=lax.GatherScatterMode.FILL_OR_DROP, indices_are_sorted=False
    )
    result = jax.vmap(write)(x.data, at, masked(items, updates.layout, updates.data))
    return Value(masked(items, x.layout, result), x.layout)
