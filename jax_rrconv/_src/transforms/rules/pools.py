"""Sums, maxima and minima over windows."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.api.convolutions import region_conv
from jax_rrconv._src.api.resampling import region_pool
from jax_rrconv._src.core import compat
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out
from jax_rrconv._src.transforms.program import Step, mentions_size
from jax_rrconv._src.transforms.rules.reductions import identity
from jax_rrconv._src.transforms.sizes import Shape, Size
from jax_rrconv._src.transforms.sliding import Frame, Slide
from jax_rrconv._src.transforms.values import (
    Operand,
    Value,
    is_float,
    layout_for,
    transposed,
    with_constant_axes,
)

_COMBINE = {
    "sum": lax.add,
    "max": lax.max,
    "min": lax.min,
    "or": lax.bitwise_or,
    "and": lax.bitwise_and,
}


def _by_taps(data: Any, frame: Frame, slides: list[Slide], combine: Any, fill: Any) -> jax.Array:
    """For integers, dilated maxima and the like, which no kernel takes."""
    regions, out_regions = frame.regions()
    amounts = zip(frame.padding, slides, strict=True)
    config = [(0, 0, 0)] * 2 + [(*pair, slide.spread - 1) for pair, slide in amounts]
    data = lax.pad(data, fill, [*config, (0, 0, 0)])
    regions = lax.pad(regions, np.int32(-1), config)
    result = jnp.full((*out_regions.shape, data.shape[-1]), fill)
    for taps in np.ndindex(*(slide.taps for slide in slides)):
        axes = zip(taps, slides, out_regions.shape[2:], strict=True)
        spans = ((tap * s.dilation, count * s.stride, s.stride) for tap, s, count in axes)
        at = (slice(None),) * 2 + tuple(slice(a, a + span - k + 1, k) for a, span, k in spans)
        counts = (regions[at] == out_regions) & (out_regions >= 0)
        result = combine(result, jnp.where(counts[..., None], data[at], fill))
    return result


def _on_kernels(data: Any, frame: Frame, slides: list[Slide], kind: str) -> jax.Array:
    window, strides, dilation, *_ = zip(*slides, strict=True)
    if kind == "sum":
        return region_conv(
            data, np.ones((*window, 1, data.shape[-1]), data.dtype), *frame.regions(), pad_label=-1,
            strides=strides, padding=frame.padding, kernel_dilation=dilation,
            feature_group_count=data.shape[-1], precision="highest",
        )  # fmt: skip
    signed = jnp.asarray if kind == "max" else jnp.negative
    options: Any = {"pool_window": window, "pool_strides": strides, "pool_padding": frame.padding}
    return signed(region_pool(signed(data), *frame.regions(), pad_label=-1, **options))


def _pool(
    items: Items, x: Value, shape: Shape, params: Mapping[str, Any], kind: str, start: Any = None
) -> Value:
    """``start`` is the value that each window begins with, if it is not the kind's identity."""
    names = "window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation"
    every = list(map(Slide, *(params.get(name, [1] * len(shape)) for name in names)))
    if mentions_size([slide[:3] for slide in every]):
        raise NoRule("its window varies with the item")
    axes = [a for a, slide in enumerate(every) if slide != Slide() or isinstance(shape[a], Size)]
    others = [axis for axis in range(len(shape)) if axis not in axes]
    as_image = lambda s: (1, *(s[axis] for axis in axes), math.prod(s[axis] for axis in others))
    x = with_constant_axes(transposed(x, axes + others), as_image(x.shape))
    slides = [every[axis] for axis in axes]
    frame = Frame(items, x, as_image(shape), dict(enumerate(slides, 1)))
    # Our maximum is 0 for a window that lies wholly in the padding.
    reaches = all(items.scope.samples(n).max() < s.taps for s in slides for n in s.padding)
    has_kernel = (
        start is None and is_float(x) and len(axes) <= 3 and all(s.spread == 1 for s in slides)
    )
    has_kernel &= kind == "sum" or (reaches and all(s.dilation == 1 for s in slides))
    fill = identity(kind, x.dtype) if start is None else start
    data = frame.enter(x, fill)
    if has_kernel:
        y = frame.leave(_on_kernels(data, frame, slides, kind))
    else:
        y = frame.leave(_by_taps(data, frame, slides, _COMBINE[kind], fill))
    y = with_constant_axes(y, tuple(shape[axis] for axis in axes + others))
    return transposed(y, np.argsort(axes + others).tolist())


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _reduce_window(items: Items, step: Step, x: Value) -> Value:
    return _pool(items, x, step.shape, step.params, step.name.removeprefix("reduce_window_"))


@rule("reduce_window")
def _reduce_window_from(items: Items, step: Step, x: Value, *starts: Operand) -> Value:
    """With another first value than the identity, which the padding then holds too."""
    jaxpr, _ = compat.opened(step.params["jaxpr"])
    kind = "".join(eqn.primitive.name for eqn in jaxpr.eqns if eqn.invars == jaxpr.invars)
    if kind not in _COMBINE or len(jaxpr.eqns) != 1 or isinstance(starts[0], Value):
        raise NoRule("only a sum from 0, or a maximum, minimum, and or or, is known")
    return _pool(items, x, step.shape, step.params, kind, starts[0])


@rule("select_and_scatter_add select_and_gather_add")
def _derivative_of_maximum(items: Items, step: Step, linear: Value, x: Value) -> Value:
    """Where the function takes a derivative itself."""
    kind = "max" if step.params["select_prim"].name == "ge" else "min"
    is_tangent = step.name == "select_and_gather_add"
    layout = layout_for(items, step.shape if is_tangent else linear.shape)

    def pool(x: Value) -> Value:
        inner = items.inner()
        return laid_out(inner, _pool(inner, x, layout.shape, step.params, kind), layout)

    if is_tangent:
        return jax.jvp(pool, (x,), (laid_out(items, linear, x.layout),))[1]
    return jax.vjp(pool, x)[1](laid_out(items, linear, layout))[0]
