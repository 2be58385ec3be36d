"""This library's own primitives, inside an item. `simplify` has expanded those not named here.

Each runs as it is, on the canvas, with labels that tell both the item and the caller's region.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.core.primitives import bind, forward_p, input_grad_p
from jax_rrconv._src.core.roles import LABELS, ROLES, Axes
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import conform, laid_out, stacked
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.sizes import Shape, replaced, varying_axes
from jax_rrconv._src.transforms.sliding import Frame, Slide
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    data_shape,
    labels,
    layout_for,
    masked,
    places_of,
    with_constant_axes,
)


def _joined_labels(items: Items, own: Any, given: Any, pad_label: int | None) -> tuple[Any, Any]:
    """The item in the low bits and the caller's label in the others, and where that did not fit."""
    bits = items.labels_per_row.bit_length()
    is_padding = (own < 0) | (False if pad_label is None else given == pad_label)
    moved = given.astype(jnp.int32) << bits
    return jnp.where(is_padding, -1, moved | own), ~is_padding & (moved >> bits != given)


def _pixels(shape: Shape) -> Shape:
    return *shape[:-2], 1, 1


def _slide(
    items: Items, primitive: Any, op: Any, given: dict[str, Operand], shape: Shape
) -> list[Value]:
    """``shape`` is that of the first result."""
    spec, window, is_back = op.spec, op.spec.window, primitive is input_grad_p
    source = "dy" if is_back else "x"
    near = ("dy", "out_regions", "output_winners") if is_back else ("x", "regions")
    padding = window.transposed_padding if is_back else window.padding
    strides, spreads = (window.strides, (1,) * window.rank)[:: -1 if is_back else 1]
    slides = map(Slide, window.shape, strides, window.dilation, padding, spreads)
    first = len(shape) - 2 - window.rank
    weights = {r: x for r, x in given.items() if ROLES[r] in (Axes.KERNEL, Axes.CHANNELS)}
    if any(varying_axes(x.shape) for x in weights.values()):
        raise NoRule("its kernel has an axis that varies")
    is_own = any(isinstance(x, Value) for x in weights.values())
    frame = Frame(items, given[source], shape, dict(enumerate(slides, first)), stack=is_own)

    def data(role: str, x: Operand) -> jax.Array:
        if role in weights:
            return masked(items, x.layout, x.data) if isinstance(x, Value) else x[None]
        grid = given[source].shape if role in near else shape
        x = with_constant_axes(x, (*x.shape, 1, 1)) if role in LABELS else x
        full_shape = replaced(x.shape, {axis: grid[axis] for axis in varying_axes(grid)})
        x = laid_out(items, x, layout_for(items, full_shape, places_of(x)))
        return frame.enter(x) if role in near else frame.beside_result(x)

    arrays = {role: data(role, x) for role, x in given.items()}
    layouts = (frame.ins, frame.outs)[:: -1 if is_back else 1]
    is_lost: Any = False
    if "output_winners" in arrays:  # each winner is a tap in its own item
        arrays[source] = masked(items, frame.ins, arrays[source])
    else:
        for role, layout in zip(LABELS, layouts, strict=True):
            own = labels(items, layout)
            if layout is frame.ins and layout.shape != given[source].shape:  # items were moved
                present = laid_out(items, np.True_, layout_for(items, _pixels(given[source].shape)))
                own = jnp.where(frame.enter(present), own, -1)
            if role in arrays:
                own, lost = _joined_labels(items, own, arrays[role], spec.pad_label)
                is_lost = lost if role == LABELS[not is_back] else is_lost
            grid = data_shape(items, layout)[1 + first : -2]
            arrays[role] = jnp.broadcast_to(own[..., 0, 0], (*own.shape[: 1 + first], *grid))
        spec = dataclasses.replace(spec, pad_label=-1, holes=False)
    in_shape = data_shape(items, layouts[0])[1 + first : -2]
    window = dataclasses.replace(window, in_shape=in_shape, padding=tuple(frame.padding))
    if is_back:
        window = dataclasses.replace(window, padding=window.transposed_padding)
    y, *others = bind(primitive, dataclasses.replace(spec, window=window), arrays, op.results)
    if is_lost is not False:
        y = jnp.where(is_lost, jnp.nan, y)
    y = masked(items, frame.outs, y) if "output_winners" in arrays else y
    return [frame.leave(result) for result in (y, *others)]


@rule("rrconv_forward rrconv_input_grad rrconv_tangent")
def _convolution(items: Items, step: Step, *operands: Operand) -> list[Value]:
    op = step.params["op"]
    given = dict(zip(op.operands, operands, strict=True))
    return _slide(items, step.origin[0].primitive, op, given, step.shape)


@rule("rrconv_kernel_grad")
def _kernel_gradient(items: Items, step: Step, *operands: Operand) -> Value:
    """Where the function takes a gradient itself. Each item has its own."""
    given = dict(zip(step.params["op"].operands, operands, strict=True))
    dy, op = stacked(items, given.pop("dy")), dataclasses.replace(step.params["op"], results=("y",))

    def convolve(kernel: Value) -> Value:
        inner = items.inner()
        return stacked(inner, _slide(inner, forward_p, op, given | {"kernel": kernel}, dy.shape)[0])

    return jax.vjp(convolve, stacked(items, jnp.zeros(step.shape, step.outputs[0].dtype)))[1](dy)[0]


def _for_all_items(
    items: Items, step: Step, layout: Layout, regions: Operand, table: Shape
) -> tuple[jax.Array, Any]:
    """The labels and the ``op`` of one call in which each region of each item has its own row.

    ``table`` is the shape of one item's rows, ``(*batch, regions, channels)``.
    """
    if varying_axes(table) or len(layout.places) > 1:
        raise NoRule("only its spatial axes may vary")
    *batch, count, _ = table
    given = conform(items, with_constant_axes(regions, (*regions.shape, 1)), layout)
    examples = np.arange(math.prod(batch)).reshape(1, *batch, *[1] * (given.ndim - 1 - len(batch)))
    own, slots = labels(items, layout), items.labels_per_row if layout.places else 1
    joined = ((own % slots) * examples.size + examples) * count + given
    joined = jnp.where((own >= 0) & (given >= 0) & (given < count), joined, -1)
    op = dataclasses.replace(step.params["op"], count=slots * examples.size * count, rank=1)
    return joined.reshape(len(joined), -1), op


@rule("rrconv_reduce")
def _reduce(items: Items, step: Step, x: Operand, regions: Operand) -> list[Value]:
    layout = layout_for(items, x.shape, places_of(x))
    joined, op = _for_all_items(items, step, layout, regions, step.shape)
    tables = step.bind(laid_out(items, x, layout).data.reshape(*joined.shape, -1), joined, op=op)
    by_item = items.by_item if layout.places else lambda table: table[:, 0]
    return [
        Value(by_item(table.reshape(len(table), -1, *node.shape)), Layout(node.shape))
        for table, node in zip(tables, step.outputs, strict=True)
    ]


@rule("rrconv_broadcast")
def _broadcast(items: Items, step: Step, values: Operand, regions: Operand) -> Value:
    layout = layout_for(items, step.shape, places_of(regions))
    joined, op = _for_all_items(items, step, layout, regions, values.shape)
    table = (items.by_row if layout.places else jnp.asarray)(stacked(items, values).data)
    (data,) = step.bind(table.reshape(len(joined), op.count, -1), joined, op=op)
    return Value(data.reshape(data_shape(items, layout)), layout)
