"""Input gradients that are a sum of several, which a half type must round only once.

An input has several where it is copied: into the padding, to each filter of a channel multiplier,
or along a batch axis. Those parts are computed in float32.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jax_rrconv._src.core.padding import Border
from jax_rrconv._src.core.primitives import bind, bind_with_border, input_grad_p
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, Op, Shaped, Spec, channels, rounded


def needs_wide_parts(spec: Spec, dy: Shaped) -> bool:
    """A family that was forced may have no float32."""
    return dy.dtype.itemsize == 2 and not isinstance(spec.implementation, ForcedFamily)


def widened(spec: Spec, arrays: Arrays) -> dict[str, jax.Array]:
    """The operands of such a part. TF32 holds them exactly."""
    if not needs_wide_parts(spec, arrays["dy"]):
        return dict(arrays)
    wide = lambda array: rounded(array, arrays["dy"].dtype).astype(jnp.float32)
    return {role: a if role in LABELS else wide(a) for role, a in arrays.items()}


def on_repeated_channels(primitive: Primitive, op: Op, arrays: Arrays) -> list[jax.Array]:
    """A plain primitive with a channel multiplier, as a depthwise one on repeated channels."""
    _, groups, outs = channels(arrays)

    def as_depthwise(array: jax.Array) -> jax.Array:
        rest = array.shape[:-2]
        return jnp.broadcast_to(array, (*rest, groups, outs)).reshape(*rest, groups * outs, 1)

    is_summed = op.results == ("dx",)
    values = widened(op.spec, arrays) if is_summed else arrays
    operands = {role: a if role in LABELS else as_depthwise(a) for role, a in values.items()}
    (result,) = bind(primitive, op.spec, operands, op.results, op.kept)
    result = result.reshape(*result.shape[:-2], groups, outs)
    return [result.sum(-1, keepdims=True).astype(arrays["dy"].dtype) if is_summed else result]


def _without(array: jax.Array, axis: int, start: int, count: int) -> jax.Array:
    ends = (lax.slice_in_dim(array, *r, axis=axis) for r in [(0, start), (start + count, None)])
    return jnp.concatenate(list(ends), axis)


def _near_ends(op: Op, arrays: Arrays, axis: int, margin: int) -> jax.Array:
    """dx on a grid that lacks the middle of an axis. It is right within ``margin`` of the ends."""
    w, first_axis = op.spec.window, len(op.spec.batch_shape(arrays))
    size, stride, low = w.in_shape[axis], w.strides[axis], w.padding[axis][0]
    # The outputs from `start` to `end` read neither margin.
    start = max(-(-(margin + low) // stride), 0)
    end = min((size - margin + low - w.extent[axis]) // stride + 1, w.out_shape[axis])
    count = max(min(end - start, (size - 2 * margin) // stride, w.out_shape[axis] - 1), 0)
    outputs = start, count
    cuts = {"dy": outputs, "out_regions": outputs, "regions": (margin, count * stride)}
    short = {
        role: _without(array, first_axis + axis, *cuts[role]) if count and role in cuts else array
        for role, array in arrays.items()
    }
    in_shape = tuple(n - count * stride * (i == axis) for i, n in enumerate(w.in_shape))
    spec = dataclasses.replace(op.spec, window=dataclasses.replace(w, in_shape=in_shape))
    (dx,) = bind_with_border(input_grad_p, dataclasses.replace(op, spec=spec), widened(spec, short))
    return dx.astype(arrays["dy"].dtype)


def with_wide_margins(op: Op, arrays: Arrays) -> list[jax.Array]:
    """Where the padding holds copies. Positions that have none get what zero padding gives."""
    window, first_axis = op.spec.window, len(op.spec.batch_shape(arrays))
    spec = dataclasses.replace(op.spec, window=dataclasses.replace(window, modes=()))
    (dx,) = bind(input_grad_p, spec, arrays, op.results)
    for axis, size in enumerate(window.in_shape):
        if copies := max(Border(window).amounts(axis)):
            margin, along = min(copies + (window.mode(axis) == "reflect"), size), first_axis + axis
            ends = _near_ends(op, arrays, axis, margin)
            if ends.shape == dx.shape:
                return [ends]
            for source, place in (0, 0), (ends.shape[along] - margin, size - margin):
                part = lax.slice_in_dim(ends, source, source + margin, axis=along)
                dx = lax.dynamic_update_slice_in_dim(dx, part, place, along)
    return [dx]
