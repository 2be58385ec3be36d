"""``lax``'s convolutions, on our kernels with labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.arguments.conv import float_values, parse_conv
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import is_shared, rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import stacked
from jax_rrconv._src.transforms.passes.epilogues import suits_kernels
from jax_rrconv._src.transforms.program import Step, mentions_size
from jax_rrconv._src.transforms.rules.epilogues import Epilogue
from jax_rrconv._src.transforms.shifting import padded
from jax_rrconv._src.transforms.sizes import Shape, Size
from jax_rrconv._src.transforms.sliding import Frame, Slide
from jax_rrconv._src.transforms.values import Layout, Operand, Value, data_shape, masked, transposed


def _slides(step: Step, taps: Shape) -> list[Slide]:
    names = "window_strides", "rhs_dilation", "padding", "lhs_dilation"
    return list(map(Slide, taps, *(step.params[name] for name in names)))


def _on_stacks(items: Items, step: Step, x: Operand, kernel: Operand) -> Value:
    """Any convolution at all, such as the gradient of a kernel, by ``lax`` on padded items."""
    (_, _, *ins), (_, _, *taps), (_, _, *outs) = step.params["dimension_numbers"]
    x, layout, is_own = stacked(items, x), Layout(step.shape), isinstance(kernel, Value)
    weights = masked(items, Layout(kernel.shape), stacked(items, kernel).data) if is_own else kernel
    slides = _slides(step, tuple(weights.shape[is_own + axis] for axis in taps))
    padding, spreads = [], []
    for axis, out, slide in zip(ins, outs, slides, strict=True):
        if isinstance(low := slide.padding[0], Size):
            x = stacked(items, padded(items, x, {axis: (low, 0, slide.spread - 1)}))
            low, slide = 0, slide._replace(spread=1)
        extents = x.data.shape[1 + axis], data_shape(items, layout)[1 + out]
        padding.append(slide.padding_for(low, *extents))
        spreads.append(slide.spread)
    convolve = lambda *xs: step.bind(*xs, padding=tuple(padding), lhs_dilation=tuple(spreads))
    data = masked(items, x.layout, x.data)
    # vmap would make groups of the items, and XLA may multiply other groups' NaN by zero.
    y = (
        lax.map(lambda pair: convolve(*pair), (data, weights))
        if is_own
        else jax.vmap(convolve, (0, None))(data, weights)
    )
    return Value(masked(items, layout, y), layout)


@rule("conv_general_dilated", always=True)
def _convolve(items: Items, step: Step, x: Operand, kernel: Operand, *more: Operand) -> Value:
    params = step.params
    if is_shared(step, x, kernel):
        return step.bind(x, kernel)
    if mentions_size([params["feature_group_count"], params["batch_group_count"]]):
        raise NoRule("its number of groups varies")
    if isinstance(kernel, Value) or not suits_kernels(step):
        return _on_stacks(items, step, x, kernel)
    ins, taps, outs = ([spec[0], *spec[2:], spec[1]] for spec in params["dimension_numbers"])
    epilogue = Epilogue(items, step, more, kernel.shape[taps[0]])
    kernel = jnp.transpose(kernel, [*taps[1:], taps[0]])  # (*window, in, out)
    if epilogue.scale is not None:
        kernel = kernel * epilogue.scale.reshape(*[1] * (kernel.ndim - 1), -1)
    slides, shape = _slides(step, kernel.shape[:-2]), tuple(epilogue.shape[axis] for axis in outs)
    x = transposed(x, ins)
    frame = Frame(items, x, shape, dict(enumerate(slides, 1)))
    data, residual = frame.enter(x), epilogue.residual
    if residual is not None:
        residual = frame.beside_result(transposed(residual, outs))
    is_transposed = any(slide.spread > 1 for slide in slides)
    regions, out_regions = frame.regions()
    conv = parse_conv(
        float_values(data, kernel, epilogue.bias, residual, epilogue.dtype), epilogue.activation,
        [slide.stride * slide.spread for slide in slides], frame.padding, "zeros",
        params["rhs_dilation"], params["feature_group_count"], None, params["precision"], None,
        transpose_kernel=False if is_transposed else None,
    ).with_labels(regions, out_regions, -1)  # fmt: skip
    amounts = (items.scope.samples(amount) for slide in slides for amount in slide.padding)
    is_inside = items.are_boxes and not is_transposed and all((a <= 0).all() for a in amounts)
    y = conv.with_spec(whole_windows=is_inside).run()
    return epilogue.finish(transposed(frame.leave(y), np.argsort(outs).tolist()))
