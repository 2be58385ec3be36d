"""Follows an array's channels through reshapes, to tell which operands go by channel or group."""

import math

import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.program import Node, Step
from jax_rrconv._src.transforms.sizes import Shape, collapsed, replaced, varying_axes
from jax_rrconv._src.transforms.values import is_float


def is_reshape(step: Step) -> bool:
    if step.name == "broadcast_in_dim":
        axes = step.params["broadcast_dimensions"]
        return math.prod(step.shape) == math.prod(step.inputs[0].shape) and list(axes) == sorted(
            axes
        )
    return step.name == "squeeze" or (step.name == "reshape" and step.params["dimensions"] is None)


def keeps_precision(step: Step, of: Node) -> bool:
    """Whether it converts to a float type that holds every value of that node's."""
    result = step.outputs[0]
    is_conversion = step.name == "convert_element_type" and is_float(result) and is_float(of)
    return is_conversion and jnp.promote_types(result.dtype, of.dtype) == result.dtype


def one_position(shape: Shape, original: Shape) -> tuple[int, ...] | None:
    """What a reshape of ``original`` to ``shape`` does to the channels at one position.

    It is None if the reshape mixes channels and positions. ``(8, 4 * h * w)`` from ``(32, h, w)``
    gives ``(8, 4)``.
    """
    if shape == original:
        return collapsed(shape)
    merged = 1
    spans = [varying_axes(s) for s in (original, shape)]
    if not all(axes and len(axes) == axes[-1] - axes[0] + 1 for axes in spans):
        return None
    for side in (lambda s, axes: s[: axes[0]]), (lambda s, axes: s[axes[-1] + 1 :]):
        before, after = (
            math.prod(side(*pair)) for pair in zip((original, shape), spans, strict=True)
        )
        if after == 0 or before % after:
            return None
        merged *= before // after
    return replaced(collapsed(shape), {spans[1][0]: merged})


def numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)
