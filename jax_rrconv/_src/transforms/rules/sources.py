"""Values that come from no array: positions, sizes and random bits. Also the collectives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule, without_varying_axes
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import stacked
from jax_rrconv._src.transforms.program import Step, varies
from jax_rrconv._src.transforms.rules.reductions import identity
from jax_rrconv._src.transforms.sizes import varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    coordinate,
    data_shape,
    full,
    layout_for,
    lookup,
    masked,
)


@rule("iota")
def _iota(items: Items, step: Step) -> Value:
    layout = layout_for(items, step.shape)
    index = coordinate(items, layout, step.params["dimension"])
    return full(items, layout, index.astype(step.outputs[0].dtype))


@rule("empty")
def _empty(items: Items, step: Step) -> Value:
    return full(items, layout_for(items, step.shape), np.zeros((), step.outputs[0].dtype))


@rule("dim_as_value")
def _size(items: Items, step: Step, *counted: Value) -> Value:
    grids = [place.grid for array in counted for place in array.places[::-1]]
    return Value(items.number(step.params["dim"], grids, step.outputs[0].dtype), Layout(()))


@rule("random_bits")
def _random_bits(items: Items, step: Step, key: Operand) -> Any:
    if key.shape:
        raise NoRule("it draws an array with a varying axis from each of several keys")
    layout = layout_for(items, step.shape)
    shape = data_shape(items, layout)
    if not isinstance(key, Value):
        return jax.tree.map(lambda bits: Value(bits, layout), step.bind(key, shape=shape))
    # Each position gets a key of its own, from its item's key and its place in the item.
    axes = varying_axes(step.shape)
    index, *places = jnp.broadcast_arrays(
        lookup(items, layout, np.arange(items.count)), *(coordinate(items, layout, a) for a in axes)
    )
    keys = key.data[index.ravel()]
    for place in places:
        keys = jax.vmap(jax.random.fold_in)(keys, place.ravel())

    def arranged(bits: jax.Array) -> Value:
        bits = bits.reshape(shape[0], *(shape[1 + axis] for axis in axes), *bits.shape[1:])
        return Value(jnp.moveaxis(bits, range(1, 1 + len(axes)), [1 + a for a in axes]), layout)

    channels = tuple(n for axis, n in enumerate(step.shape) if axis not in axes)
    return jax.tree.map(arranged, step.bind(keys, shape=channels))


def _names(step: Step) -> tuple[Any, ...]:
    names = step.params.get("axes", step.params.get("axis_name"))
    return names if isinstance(names, tuple) else (names,)


@rule("psum pmax pmin psum_invariant", always=True)
def _collective(items: Items, step: Step, *operands: Operand) -> list[Operand]:
    if varies(step):
        raise NoRule("it combines arrays whose sizes differ")
    if items.axis_name not in _names(step):
        return without_varying_axes(items, step, *operands)
    if step.params.get("axis_index_groups") is not None:
        raise NoRule("items cannot be put into groups by their index")
    kind, results = step.name[1:4], []
    others = tuple(name for name in _names(step) if name != items.axis_name)
    for x in (stacked(items, x) for x in operands):
        data = masked(items, x.layout, x.data, identity(kind, x.dtype))
        result = getattr(jnp, kind)(data, 0).astype(x.dtype)
        results += jax.tree.leaves(step.bind(result, axes=others) if others else result)
    return results


@rule("axis_index", always=True)
def _axis_index(items: Items, step: Step) -> Operand:
    is_ours = items.axis_name in _names(step)
    return Value(np.arange(items.count, dtype=np.int32), Layout(())) if is_ours else step.bind()


@rule("item_count", always=True)
def _item_count(items: Items, step: Step) -> jax.Array:
    return jnp.sum(items.valid).astype(step.outputs[0].dtype)


@rule("all_gather all_to_all ppermute reduce_scatter pbroadcast", always=True)
def _exchange(items: Items, step: Step, *operands: Operand) -> list[Operand]:
    if items.axis_name in _names(step) or varies(step):
        raise NoRule("the number of items varies; psum, pmean, pmax and pmin work")
    return without_varying_axes(items, step, *operands)
