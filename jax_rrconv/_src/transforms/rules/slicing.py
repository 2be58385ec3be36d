"""Slicing, padding, joining and reversing."""

from typing import Any

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import per_element, reindexed, resized_layout
from jax_rrconv._src.transforms.program import Step, mentions_size
from jax_rrconv._src.transforms.rules.elementwise import acts_on_varying, along_other_axes
from jax_rrconv._src.transforms.shifting import Piece, Span, assembled, padded, shifted, sliced
from jax_rrconv._src.transforms.sizes import replaced
from jax_rrconv._src.transforms.values import Operand, Value, coordinate, full


@rule("slice")
def _slice(items: Items, step: Step, x: Operand) -> Operand:
    starts, strides = step.params["start_indices"], step.params["strides"] or [1] * len(x.shape)
    axes = range(len(x.shape))
    spans = {
        a: Span(starts[a], strides[a])
        for a in axes
        if mentions_size([x.shape[a], starts[a], step.shape[a]])
    }
    # The axes that do not vary come first, which leaves less to move.
    fixed = [
        slice(None) if a in spans else slice(starts[a], step.params["limit_indices"][a], strides[a])
        for a in axes
    ]
    shape = replaced(step.shape, {axis: x.shape[axis] for axis in spans})
    x = Value(x.data[:, *fixed], x.layout.like(shape)) if isinstance(x, Value) else x[*fixed]
    return sliced(items, x, step.shape, spans)


@rule("pad")
def _pad(items: Items, step: Step, x: Operand, fill: Operand) -> Any:
    config = step.params["padding_config"]
    changed = [axis for axis, amounts in enumerate(config) if amounts != (0, 0, 0)]
    if not (acts_on_varying(x, changed) or mentions_size(config) or isinstance(fill, Value)):
        return along_other_axes(items, step, x, fill)
    return padded(items, x, {axis: config[axis] for axis in changed}, fill)


@rule("concatenate")
def _concatenate(items: Items, step: Step, *parts: Operand) -> Any:
    axis = step.params["dimension"]
    if not any(acts_on_varying(part, [axis]) for part in parts):
        return along_other_axes(items, step, *parts)
    if not items.are_boxes:
        raise NoRule("what it joins to the array would belong to no region")
    layout, pieces, start = resized_layout(items, parts[0], step.shape), [], 0
    for part in parts:
        pieces += shifted(items, part, layout, {axis: Span(-start)})
        start += part.shape[axis]
    return assembled(items, layout, pieces)


@rule("border")
def _border(items: Items, step: Step, x: Value) -> Value:
    """``before`` and ``after`` say which position of ``x`` each one of the padding copies."""
    if not items.are_boxes:
        raise NoRule("a region has no edge to copy")
    axis, before, after = (step.params[name] for name in ("axis", "before", "after"))
    layout = resized_layout(items, x, step.shape)
    pieces = shifted(items, x, layout, {axis: Span(-len(before))})
    ends = ((len(before) + x.shape[axis] + i, index) for i, index in enumerate(after))
    for position, index in *enumerate(before), *ends:
        is_there = coordinate(items, layout, axis) == per_element(items, layout, position)
        copies = shifted(items, x, layout, {axis: Span(index - position)})
        pieces += [Piece(data, inside & is_there) for data, inside in copies]
    return assembled(items, layout, pieces)


@rule("rev")
def _reverse(items: Items, step: Step, x: Value) -> Any:
    axes = step.params["dimensions"]
    if not acts_on_varying(x, axes):
        return along_other_axes(items, step, x)
    last = lambda axis: per_element(items, x.layout, x.shape[axis]) - 1
    indices = {axis: last(axis) - coordinate(items, x.layout, axis) for axis in axes}
    return full(items, x.layout, reindexed(items, x, x.layout, indices))
