"""Sums, maxima and norms over varying axes, and what runs along one."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.api.statistics import region_norm, region_reduce
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import is_float, laid_out, stacked
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.rules.elementwise import acts_on_varying, along_other_axes
from jax_rrconv._src.transforms.rules.epilogues import Epilogue
from jax_rrconv._src.transforms.sizes import Size, varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    labels,
    masked,
    transposed,
    with_constant_axes,
)


def identity(name: str, dtype: Any) -> Any:
    """The value that a reduction of this name ignores."""
    kind = (
        name.removeprefix("reduce_").removeprefix("window_").removeprefix("cum").removeprefix("arg")
    )
    if kind in ("sum", "or", "xor", "prod", "and"):
        return ~np.zeros((), dtype) if kind == "and" else np.asarray(kind == "prod", dtype)
    if dtype == bool:
        return np.asarray(kind == "min")
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    return np.asarray(high if kind == "min" else low, dtype)


def _as_positions(items: Items, x: Value, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The data as ``(rows, *positions, channels)``, with these axes as positions, and its labels."""
    x = transposed(x, [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)])
    outer, channels = x.data.shape[: 1 + len(axes)], math.prod(x.shape[len(axes) :])
    own = labels(items, x.layout)
    own = jnp.broadcast_to(own.reshape(own.shape[: len(outer)]), outer)
    if len(axes) > 3:
        own = own.reshape(len(own), -1)
    return x.data.reshape(*own.shape, channels), own


def reduce_regions(items: Items, x: Value, axes: Sequence[int], kind: str) -> Value:
    """Over axes that include all that vary."""
    # Ties among maxima share the gradient, so those are found in one step. Sums take two, the first
    # of which keeps the channels side by side.
    first = sorted(axes if kind in ("max", "min") else varying_axes(x.shape))
    data, own = _as_positions(items, x, first)
    if is_float(x):
        by_row = region_reduce(data, own, items.labels_per_row, reduction=kind)
    else:
        segments = getattr(jax.ops, f"segment_{kind}")
        of_row = lambda data, own: segments(
            data.reshape(own.size, -1), own.ravel(), items.labels_per_row
        )
        by_row = jax.vmap(of_row)(data.astype(jnp.uint8) if x.dtype == bool else data, own)
    others = [axis for axis in range(len(x.shape)) if axis not in first]
    result = items.by_item(by_row.astype(x.dtype)).reshape(-1, *(x.shape[a] for a in others))
    if second := [1 + i for i, axis in enumerate(others) if axis in axes]:
        result = lax.reduce_sum(result, second)
    return Value(result, Layout(result.shape[1:]))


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
        return reduce_regions(items, x, sorted(axes), kind)
    # Of attention's two places, the one that is left tells the items apart.
    if not (len(left) == len(gone) == 1) or kind.startswith("arg"):
        x, left = stacked(items, x), []
    others = {axis: axis - sum(a < axis for a in axes) for axis in range(len(x.shape))}
    result = step.bind(_filled(items, step, x), axes=tuple(1 + axis for axis in axes))
    return Value(result, Layout(x.shape, tuple(left)).moved(step.shape, others))


@rule("mean")
def _mean(items: Items, step: Step, x: Value) -> Value:
    """Over the varying axes, in the type of ``x``."""
    x = x if len(x.places) == 1 else stacked(items, x)
    axes = varying_axes(x.shape)
    if x.places:
        return with_constant_axes(reduce_regions(items, x, axes, "mean"), step.shape)
    inside, axes = labels(items, x.layout) >= 0, tuple(1 + axis for axis in axes)
    sums = masked(items, x.layout, x.data).sum(axes, jnp.float32)
    means = (sums / jnp.maximum(inside.sum(axes), 1)).astype(x.dtype)
    return Value(means.reshape(-1, *step.shape), Layout(step.shape))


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
    data, own = _as_positions(items, x, axes)
    epilogue = Epilogue(items, step, more, data.shape[-1])
    residual = epilogue.residual and laid_out(items, epilogue.residual, x.layout)
    result = region_norm(
        data.astype(epilogue.dtype), own, items.labels_per_row, groups=step.params["groups"],
        scale=epilogue.scale, bias=epilogue.bias, epsilon=step.params["epsilon"],
        center=step.params["center"], activation=epilogue.activation,
        residual=residual and _as_positions(items, residual, axes)[0],
    )  # fmt: skip
    order = [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)]
    ordered = transposed(x, order)
    result = Value(result.reshape(ordered.data.shape), ordered.layout)
    return epilogue.finish(transposed(result, np.argsort(order).tolist()))
