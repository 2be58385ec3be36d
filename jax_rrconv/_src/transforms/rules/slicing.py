"""Slicing, padding, joining and reversing."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import (
    padded,
    per_element,
    reindexed,
    resized_layout,
    shifted,
    sliced,
)
from jax_rrconv._src.transforms.program import Step, mentions_size
from jax_rrconv._src.transforms.rules.elementwise import (
    acts_on_varying,
    along_other_axes,
)
from jax_rrconv._src.transforms.sizes import Size, replaced
from jax_rrconv._src.transforms.values import (
    Operand,
    Value,
    coordinate,
    full,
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
    if not items.are_boxes:
        raise NoRule("what it joins to the array would belong to no region")
    layout, result = resized_layout(items, parts[0], step.shape), None
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        data, inside = shifted(items, part, layout, axis, -start)
        result = jnp.where(inside, data, jnp.zeros((), data.dtype) if result is None else result)
    return full(items, layout, result)


@rule("border")
def _border(items: Items, step: Step, x: Value) -> Value:
    """``before`` and ``after`` say which position of ``x`` each one of the padding copies."""
    if not items.are_boxes:
        raise NoRule("a region has no edge to copy")
    axis, before, after = (step.params[name] for name in ("axis", "before", "after"))
    layout = resized_layout(items, x, step.shape)
    data, inside = shifted(items, x, layout, axis, -len(before))
    result, at = jnp.where(inside, data, jnp.zeros((), x.dtype)), coordinate(items, layout, axis)
    ends = ((len(before) + x.shape[axis] + i, index) for i, index in enumerate(after))
    for position, index in *enumerate(before), *ends:
        data, inside = shifted(items, x, layout, axis, index - position)
        result = jnp.where(inside & (at == per_element(items, layout, position)), data, result)
    return full(items, layout, result)


@rule("rev")
def _reverse(items: Items, step: Step, x: Value) -> Any:
    axes = step.params["dimensions"]
    if not acts_on_varying(x, axes):
        return along_other_axes(items, step, x)
    last = lambda axis: per_element(items, x.layout, x.shape[axis]) - 1
    indices = {axis: last(axis) - coordinate(items, x.layout, axis) for axis in axes}
    return full(items, x.layout, reindexed(items, x, x.layout, indices))
