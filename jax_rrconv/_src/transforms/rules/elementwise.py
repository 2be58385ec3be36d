"""Work that treats each position by itself: on elements, or along axes that do not vary."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import is_shared, rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import conform, laid_out, may_have_gradient
from jax_rrconv._src.transforms.passes.simplify import ELEMENTWISE
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.sizes import Size, varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    data_of,
    full,
    layout_for,
    masked,
    places_of,
)


@rule(" ".join(ELEMENTWISE), always=True)
def elementwise(items: Items, step: Step, *operands: Operand) -> Operand:
    if is_shared(step, *operands):
        return step.bind(*operands)
    if any(set(varying_axes(x.shape)) - set(varying_axes(step.shape)) for x in operands):
        raise NoRule("its first operand has a fixed size where another varies; swap the two")
    layout = layout_for(items, step.shape, (place for x in operands for place in places_of(x)))
    arrays = jnp.broadcast_arrays(*(conform(items, x, layout) for x in operands))
    return full(items, layout, step.bind(*arrays))


@rule("pvary", always=True)
@rule("sharding_constraint reshard layout_constraint device_put rrconv_unsplit rrconv_stored")
def _hint(items: Items, step: Step, *operands: Operand) -> Any:
    """Where one item's array should lie says nothing about a canvas."""
    return list(operands)


@rule("optimization_barrier")
def _barrier(items: Items, step: Step, *operands: Operand) -> Any:
    return list(jax.lax.optimization_barrier(operands))


def with_extents(value: Any, extents: dict[Size, int]) -> Any:
    """A step's parameter, with the lengths of the data's axes for an item's sizes."""
    if type(value) in (tuple, list):
        return type(value)(with_extents(entry, extents) for entry in value)
    return extents[value] if isinstance(value, Size) else value


def on_layout(items: Items, step: Step, layout: Layout, *operands: Operand) -> list[Value]:
    """The step, on each row or item. All arrays with varying axes have the same, in one order."""
    arrays, extents = [], dict[Size, int]()
    for x in operands:
        if varying_axes(x.shape):
            x = laid_out(items, x, layout.like(x.shape))
            extents.update(zip(x.shape, x.data.shape[1:], strict=True))
        arrays.append(x)
    changes = {k: with_extents(v, extents) for k, v in step.params.items() if type(v) is tuple}
    axes = [0 if isinstance(x, Value) else None for x in arrays]
    call = jax.vmap(lambda *arrays: step.bind(*arrays, **changes), axes)
    results = jax.tree.leaves(call(*map(data_of, arrays)))
    layouts = [layout.like(node.shape) for node in step.outputs]
    if any(not varying_axes(x.shape) and may_have_gradient(data_of(x)) for x in arrays):
        results = [masked(items, *pair) for pair in zip(layouts, results, strict=True)]
    return [Value(*pair) for pair in zip(results, layouts, strict=True)]


def along_other_axes(items: Items, step: Step, *operands: Operand) -> list[Value]:
    """For a step that leaves the varying axes alone."""
    first = next(x for x in operands if varying_axes(x.shape))
    has_one_for_each = any(isinstance(x, Value) and not varying_axes(x.shape) for x in operands)
    return on_layout(
        items, step, Layout(first.shape) if has_one_for_each else first.layout, *operands
    )


def acts_on_varying(x: Operand, axes: Iterable[int]) -> bool:
    return any(isinstance(x.shape[axis], Size) for axis in axes)


@rule("bitcast_convert_type fft reduce")
def _only_along_others(items: Items, step: Step, *operands: Operand) -> Any:
    axes = step.params.get("dimensions", range(-len(step.params.get("fft_lengths", ())), 0))
    if acts_on_varying(operands[0], axes):
        raise NoRule("it runs along an axis that varies")
    return along_other_axes(items, step, *operands)
