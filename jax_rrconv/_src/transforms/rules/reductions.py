"""Sums, maxima and norms over varying axes, and what runs along one."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.api.statistics import region_norm
from jax_rrconv._src.core.spec import accumulator
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out, stacked
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.rules.elementwise import acts_on_varying, along_other_axes
from jax_rrconv._src.transforms.rules.epilogues import Epilogue
from jax_rrconv._src.transforms.sizes import Size, varying_axes
from jax_rrconv._src.transforms.statistics import as_positions, reduced
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    labels,
    masked,
    transposed,
)


def identity(name: str, dtype: Any) -> Any:
    """The value that a reduction of this name ignores."""
    kind = (
        name.removeprefix("reduce_").removeprefix("window_").removeprefix("cum").removeprefix("arg")
    )
    if kind in ("sum", "or", "xor", "prod", "and"):
        return ~np.zeros((), dtype) if kind == "and" else np.asarray(kind == "prod", dtype)
    if dtype == jnp.bool_:
        return np.asarray(kind == "min")
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    return np.asarray(high if kind == "min" else low, dtype)


def _filled(items: Items, step: Step, x: Value) -> jax.Array:
    return masked(items, x.layout, x.data, identity(step.name, x.dtype))


@rule("reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor argmax argmin")
def _reduce(items: Items, step: Step, x: Value) -> Any:
    axes, kind = step.params["axes"], step.name.removeprefix("reduce_")
    if not acts_on_varying(x, axes):
        return along_other_axes(items, step, x)
    kind = {"and": "min", "or": "max"}.get(kind, kind) if x.dtype == bool else kind
    left = [place for place in x.places if set(place.axes).isdisjoint(axes)]
    gone = [place for place in x.places if set(place.axes) <= set(axes)]
    if x.places and gone == list(x.places) and kind in ("sum", "max", "min"):
        return reduced(items, x, axes, kind)
    # Of attention's two places, the one that is left tells the items apart.
    if not (len(left) == len(gone) == 1) or kind.startswith("arg"):
        x, left = stacked(items, x), []
    others = {axis: axis - sum(a < axis for a in axes) for axis in range(len(x.shape))}
    result = step.bind(_filled(items, step, x), axes=tuple(1 + axis for axis in axes))
    return Value(result, Layout(x.shape, tuple(left)).moved(step.shape, others))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _softmax_where(x: jax.Array, inside: jax.Array, axis: int) -> jax.Array:
    """Its gradient needs only its result."""
    wide = jnp.where(inside, x.astype(accumulator(x.dtype)), -jnp.inf)
    # Without the barrier XLA makes one kernel of it, which on a long row is slower than three.
    largest = jax.lax.optimization_barrier(wide.max(axis, keepdims=True))
    total = jnp.exp(wide - largest).sum(axis, keepdims=True)
    # With the same `largest`, XLA would store the powers in between.
    largest, total = jax.lax.optimization_barrier((largest, total))
    return jnp.where(inside, jnp.exp(wide - largest) / total, 0).astype(x.dtype)


@_softmax_where.defjvp
def _softmax_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Without the barrier and the checkpoint, training would keep a wider copy of y.
    y = jax.lax.optimization_barrier(_softmax_where(*primals, axis))

    @partial(jax.checkpoint, prevent_cse=False)
    def slope(y: jax.Array, inside: jax.Array, dx: jax.Array) -> jax.Array:
        wide, dx = (a.astype(accumulator(y.dtype)) for a in (y, dx))
        dx = jnp.where(inside, dx, 0)
        dy = wide * (dx - (wide * dx).sum(axis, keepdims=True))
        return jnp.where(inside, dy, 0).astype(y.dtype)

    return y, slope(y, primals[1], tangents[0])


@rule("softmax")
def _softmax(items: Items, step: Step, x: Value) -> Value:
    """One that `find_softmaxes` has found."""
    axis = step.params["axis"]
    is_pairwise = len(x.places) == 2 and any(place.axes == (axis,) for place in x.places)
    x = x if is_pairwise else stacked(items, x)
    return Value(_softmax_where(x.data, labels(items, x.layout) >= 0, 1 + axis), x.layout)


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def _cumulative(items: Items, step: Step, x: Value) -> Any:
    if not acts_on_varying(x, [step.params["axis"]]):
        return along_other_axes(items, step, x)
    x = stacked(items, x)
    result = step.bind(_filled(items, step, x), axis=1 + step.params["axis"])
    return Value(masked(items, x.layout, result), x.layout)


@rule("sort")
def _sort(items: Items, step: Step, *operands: Value) -> Any:
    axis, keys = step.params["dimension"], step.params["num_keys"]
    if not acts_on_varying(operands[0], [axis]):
        return along_other_axes(items, step, *operands)
    layout, arrays = Layout(step.shape), [stacked(items, x).data for x in operands]
    is_padding = jnp.broadcast_to(labels(items, layout) < 0, arrays[0].shape)
    _, *results = step.bind(is_padding, *arrays, dimension=1 + axis, num_keys=1 + keys)
    return [Value(result, layout) for result in results]


@rule("top_k")
def _top_k(items: Items, step: Step, x: Value) -> Any:
    axis = step.params.get("axis", len(x.shape) - 1)
    if not acts_on_varying(x, [axis]):
        return along_other_axes(items, step, x)
    if isinstance(step.params["k"], Size):
        raise NoRule("k varies with the item; sort instead")
    x = stacked(items, x)
    results = jax.vmap(step.bind)(masked(items, x.layout, x.data, identity("max", x.dtype)))
    return [Value(result, Layout(step.shape)) for result in results]


@rule("norm")
def _norm(items: Items, step: Step, x: Value, *more: Operand) -> Value:
    """A group norm that `find_norms` has found. The channels are all axes that do not vary."""
    x = x if len(x.places) == 1 else stacked(items, x)
    axes = varying_axes(x.shape)
    data, own = as_positions(items, x, axes)
    epilogue = Epilogue(items, step, more, data.shape[-1])
    residual = epilogue.residual
    if residual is not None:
        residual = as_positions(items, laid_out(items, residual, x.layout), axes)[0]
    result = region_norm(
        data.astype(epilogue.dtype), own, items.labels_per_row, groups=step.params["groups"],
        scale=epilogue.scale, bias=epilogue.bias, epsilon=step.params["epsilon"],
        center=step.params["center"], activation=epilogue.activation, residual=residual,
    )  # fmt: skip
    order = [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)]
    ordered = transposed(x, order)
    y = Value(result.reshape(ordered.data.shape), ordered.layout)
    return epilogue.finish(transposed(y, np.argsort(order).tolist()))
