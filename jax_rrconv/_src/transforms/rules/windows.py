"""Convolutions and pools.

On the canvas, an item starts at corresponding positions of a window's input and output grids. So
one call with labels serves all items, given the same padding before each. Padding after an item
needs no care: its taps have another label. SAME's padding before an item depends on its size, and
there the items that need more are first moved along inside their slots.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.api.convolutions import region_conv
from jax_rrconv._src.api.resampling import region_conv_transpose, region_pool
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import (
    is_float,
    laid_out,
    padded,
    resized_layout,
    scale_between,
    sliced,
    stacked,
)
from jax_rrconv._src.transforms.passes.epilogues import suits_kernels
from jax_rrconv._src.transforms.program import Step, mentions_size
from jax_rrconv._src.transforms.rules.epilogues import Epilogue
from jax_rrconv._src.transforms.rules.reductions import identity
from jax_rrconv._src.transforms.sizes import Dim, Shape, Size, varying_axes
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Value,
    data_shape,
    labels,
    layout_for,
    masked,
    transposed,
    with_constant_axes,
)


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window along one axis."""

    taps: Dim = 1
    stride: int = 1
    dilation: int = 1
    low: Dim = 0
    spread: int = 1  # how far apart a transposed convolution puts its inputs

    def padding(self, ins: int, outs: int) -> tuple[int, int]:
        """That which gives so many outputs."""
        reach = (outs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.low, reach - self.low - ((ins - 1) * self.spread + 1)


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


def _layouts(
    items: Items, x: Value, shape: Shape, slides: Sequence[Slide]
) -> tuple[Layout, Layout]:
    """For the input and the output, in which one window serves all items."""
    steps = [1, *(slide.stride / slide.spread for slide in slides), 1]
    is_still = [True, *(slide == Slide() for slide in slides), True]
    for ins in x.layout, layout_for(items, x.shape):
        outs = resized_layout(items, Value(None, ins), shape)
        lines_up = (
            (is_still[axis] or len(ins.factors(axis)) == 1)
            and math.isclose(scale_between(ins, outs, axis) or 0, steps[axis])
            for axis in varying_axes(x.shape)
        )
        if len(ins.places) == 1 and varying_axes(shape) == varying_axes(x.shape) and all(lines_up):
            return ins, outs
    return Layout(x.shape), Layout(shape)


def _slide(
    items: Items, x: Value, shape: Shape, slides: list[Slide], fill: Any, call: Callable[..., Any]
) -> Value:
    """``x`` and ``shape`` are ``(batch, *spatial, channels)``, and only spatial axes vary.

    ``call`` gets the data, the labels of inputs and outputs, the padding and the result's layout.
    """
    wanted, crops, shape = shape, [], list(shape)  # type: ignore[assignment]
    for axis, slide in enumerate(slides, 1):
        if isinstance(slide.low, Size):
            lows = items.scope.samples(slide.low)
            if slide.spread == 1:
                low = int(lows.min())
                x = padded(items, x, axis, (slide.low - low, 0, 0), fill)
            else:
                low = int(lows.max())
                crops.append((axis, low - slide.low))
                shape[axis] += low - slide.low  # type: ignore[index]
            if lows.max() - lows.min() > slide.taps * slide.dilation + slide.stride * slide.spread:
                raise NoRule("its padding grows with the item")
            slides[axis - 1] = dataclasses.replace(slide, low=low)
    ins, outs = _layouts(items, x, tuple(shape), slides)
    x, extents = laid_out(items, x, ins), data_shape(items, outs)
    pairs = zip(slides, x.data.shape[2:-1], extents[2:-1], strict=True)
    padding = [slide.padding(*sizes) for slide, *sizes in pairs]
    items.follow_window(ins, outs, slides, padding)
    own = (
        jnp.broadcast_to(labels(items, layout)[..., 0], data_shape(items, layout)[:-1])
        for layout in (ins, outs)
    )
    y = Value(call(x.data, *own, padding, outs), outs)
    for axis, start in crops:
        y = sliced(items, y, axis, start, wanted[axis])
    return y


def _conv_slides(step: Step, taps: Shape) -> list[Slide]:
    p = step.params
    lows = (low for low, _ in p["padding"])
    return list(map(Slide, taps, p["window_strides"], p["rhs_dilation"], lows, p["lhs_dilation"]))


def _conv_of_stacks(items: Items, step: Step, x: Operand, kernel: Operand) -> Value:
    """Any convolution at all, such as a gradient of one, by ``lax`` on padded items."""
    (_, _, *ins), (_, _, *taps), (_, _, *outs) = step.params["dimension_numbers"]
    x, layout = stacked(items, x), Layout(step.shape)
    is_own = isinstance(kernel, Value)
    weights = masked(items, Layout(kernel.shape), stacked(items, kernel).data) if is_own else kernel
    slides, padding = _conv_slides(step, [weights.shape[is_own + axis] for axis in taps]), []
    for axis, out, slide in zip(ins, outs, slides, strict=True):
        if isinstance(slide.low, Size):
            x = stacked(items, padded(items, x, axis, (slide.low, 0, slide.spread - 1)))
            slides[len(padding)] = slide = dataclasses.replace(slide, low=0, spread=1)
        padding.append(slide.padding(x.data.shape[1 + axis], data_shape(items, layout)[1 + out]))
    spreads = tuple(slide.spread for slide in slides)
    convolve = lambda *arrays: step.bind(*arrays, padding=tuple(padding), lhs_dilation=spreads)
    y = jax.vmap(convolve, (0, 0 if is_own else None))(masked(items, x.layout, x.data), weights)
    return Value(masked(items, layout, y), layout)


@rule("conv_general_dilated")
def _conv(items: Items, step: Step, x: Operand, kernel: Operand, *more: Operand) -> Value:
    p = step.params
    if mentions_size([p["feature_group_count"], p["batch_group_count"]]):
        raise NoRule("its number of groups varies")
    if isinstance(kernel, Value) or not suits_kernels(step):
        return _conv_of_stacks(items, step, x, kernel)
    ins, taps, outs = ([spec[0], *spec[2:], spec[1]] for spec in p["dimension_numbers"])
    epilogue = Epilogue(step, more, kernel.shape[taps[0]])
    x, shape = transposed(x, ins), tuple(epilogue.shape[axis] for axis in outs)
    kernel = jnp.transpose(kernel, [*taps[1:], taps[0]])  # (*window, in, out)
    slides = _conv_slides(step, kernel.shape[:-2])
    if extra := isinstance(shape[0], Size):  # a batch that varies is one more spatial axis
        x, kernel = with_constant_axes(x, (1, *x.shape)), kernel[None]
        shape, slides = (1, *shape), [Slide(), *slides]
    if epilogue.scale is not None:
        kernel = kernel * epilogue.scale.reshape(*[1] * (kernel.ndim - 1), -1)
    is_transposed = any(slide.spread > 1 for slide in slides)

    def call(data: Any, regions: Any, out_regions: Any, padding: Any, layout: Layout) -> Any:
        caller = layout.like(layout.shape[extra:])
        residual = epilogue.residual(items, caller.moved(epilogue.shape, outs))
        return (region_conv_transpose if is_transposed else region_conv)(
            data, kernel, regions, out_regions, pad_label=-1, bias=epilogue.bias,
            residual=residual and transposed(residual, outs).data.reshape(data_shape(items, layout)),
            activation=epilogue.activation, strides=[s.stride * s.spread for s in slides],
            padding=padding, kernel_dilation=[slide.dilation for slide in slides],
            feature_group_count=p["feature_group_count"], dtype=epilogue.dtype,
            precision=p["precision"],
        )  # fmt: skip

    y = _slide(items, x, shape, slides, 0, call)
    return epilogue.finish(items, transposed(with_constant_axes(y, shape[extra:]), _inverse(outs)))


def _pool(items: Items, x: Value, shape: Shape, params: Any, kind: str) -> Value:
    rank = len(x.shape)
    if mentions_size([params["window_dimensions"], params["window_strides"]]):
        raise NoRule("its window varies with the item")
    lows = (low for low, _ in params["padding"])
    dilations = (params.get(name, [1] * rank) for name in ("window_dilation", "base_dilation"))
    all_slides = list(
        map(
            Slide,
            params["window_dimensions"],
            params["window_strides"],
            next(dilations),
            lows,
            next(dilations),
        )
    )
    is_moving = lambda a: (
        all_slides[a] != Slide() or x.shape[a] != shape[a] or isinstance(shape[a], Size)
    )
    axes = [axis for axis in range(rank) if is_moving(axis)]
    order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
    slides, fill = [all_slides[axis] for axis in axes], identity(kind, x.dtype)
    as_images = lambda s: (1, *(s[a] for a in axes), math.prod(s[a] for a in order[len(axes) :]))
    # Our kernels give 0 for a window that lies wholly in the padding.
    reaches = (
        items.scope.samples(side).max() < all_slides[a].taps
        for a in axes
        for side in params["padding"][a]
    )
    is_native = is_float(x) and len(axes) <= 3 and all(s.spread == 1 for s in slides)
    is_native &= kind == "sum" or (all(reaches) and all(s.dilation == 1 for s in slides))
    window, strides = [s.taps for s in slides], [s.stride for s in slides]

    def call(data: Any, regions: Any, out_regions: Any, padding: Any, _: Layout) -> Any:
        if not is_native:
            return _pool_by_taps(data, regions, out_regions, padding, slides, kind)
        if kind == "sum":
            return region_conv(
                data, np.ones((*window, 1, data.shape[-1]), data.dtype), regions, out_regions,
                pad_label=-1, strides=strides, padding=padding, precision="highest",
                kernel_dilation=[s.dilation for s in slides], feature_group_count=data.shape[-1],
            )  # fmt: skip
        sign = (lambda a: a) if kind == "max" else jnp.negative
        options: Any = {"pool_window": window, "pool_strides": strides, "pool_padding": padding}
        return sign(region_pool(sign(data), regions, out_regions, pad_label=-1, **options))

    images = with_constant_axes(transposed(x, order), as_images(x.shape))
    y = _slide(items, images, as_images(shape), slides, fill, call)
    return transposed(with_constant_axes(y, tuple(shape[a] for a in order)), _inverse(order))


def _pool_by_taps(
    data: Any, regions: Any, out_regions: Any, padding: Any, slides: list[Slide], kind: str
) -> jax.Array:
    """For integers, dilations and the like, which no kernel takes."""
    fill, combine = (
        identity(kind, data.dtype),
        {"sum": lax.add, "max": lax.max, "min": lax.min}[kind],
    )
    config = [(0, 0, 0)] * 2 + [(*p, s.spread - 1) for p, s in zip(padding, slides, strict=True)]
    data, regions = (
        lax.pad(data, fill, [*config, (0, 0, 0)]),
        lax.pad(regions, np.int32(-1), config),
    )
    result = jnp.full((*out_regions.shape, data.shape[-1]), fill)
    for taps in np.ndindex(*(slide.taps for slide in slides)):
        axes = zip(taps, slides, out_regions.shape[2:], strict=True)
        at = (slice(None),) * 2 + tuple(
            slice(k * s.dilation, k * s.dilation + (n - 1) * s.stride + 1, s.stride)
            for k, s, n in axes
        )
        counts = (regions[at] == out_regions) & (out_regions >= 0)
        result = combine(result, jnp.where(counts[..., None], data[at], fill))
    return result


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _reduce_window(items: Items, step: Step, x: Value) -> Value:
    return _pool(items, x, step.shape, step.params, step.name.removeprefix("reduce_window_"))


@rule("select_and_scatter_add select_and_gather_add")
def _derivative_of_maximum(items: Items, step: Step, linear: Value, x: Value) -> Value:
    """Where the function takes a derivative itself."""
    kind = "max" if step.params["select_prim"].name == "ge" else "min"
    is_tangent = step.name == "select_and_gather_add"
    layout = layout_for(items, step.shape if is_tangent else linear.shape)
    pool = lambda x: laid_out(
        items, _pool(items.inner(), x, layout.shape, step.params, kind), layout
    )
    if is_tangent:
        return jax.jvp(pool, (x,), (laid_out(items, linear, x.layout),))[1]
    return jax.vjp(pool, x)[1](laid_out(items, linear, layout))[0]
