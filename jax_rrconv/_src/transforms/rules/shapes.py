"""Transposes, broadcasts and reshapes."""

from jax_rrconv._src.transforms.interpreter import is_shared, rule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.reshaping import reshaped
from jax_rrconv._src.transforms.sizes import varying_axes
from jax_rrconv._src.transforms.values import (
    Operand,
    expanded,
    layout_for,
    places_of,
    transposed,
    with_constant_axes,
)


@rule("transpose", always=True)
def _transpose(items: Items, step: Step, x: Operand) -> Operand:
    return transposed(x, step.params["permutation"])


@rule("squeeze", always=True)
def _squeeze(items: Items, step: Step, x: Operand) -> Operand:
    return with_constant_axes(x, step.shape)


@rule("broadcast_in_dim", always=True)
def _broadcast(items: Items, step: Step, x: Operand) -> Operand:
    if is_shared(step, x):
        return step.bind(x)
    x = expanded(x, len(step.shape), step.params["broadcast_dimensions"])
    return laid_out(items, x, layout_for(items, step.shape, places_of(x)))


@rule("reshape", always=True)
def _reshape(items: Items, step: Step, x: Operand) -> Operand:
    if (order := step.params["dimensions"]) is not None:
        x = transposed(x, order)
    if varying_axes(x.shape):
        return reshaped(items, x, step.shape)
    return with_constant_axes(x, step.shape)
