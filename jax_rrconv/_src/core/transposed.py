"""Transposed convolution, which is the input gradient of a convolution in the other direction."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.epilogue import epilogue
from jax_rrconv._src.core.primitives import bind, input_grad_p
from jax_rrconv._src.core.spec import Arrays, Spec, accumulator
from jax_rrconv._src.core.window import Window


def transpose_weights(kernel: jax.Array, rank: int) -> jax.Array:
    """From a convolution's kernel to its transpose's, or back."""
    return jnp.flip(kernel, range(-3 - rank, -3)).swapaxes(-1, -3)


def transposed_conv(spec: Spec, arrays: Arrays) -> jax.Array:
    """The window of ``spec`` runs from the result's grid to that of x."""
    window = spec.window
    operands = {"dy": arrays["x"], "kernel": transpose_weights(arrays["kernel"], window.rank)}
    if "regions" in arrays:
        operands |= {"regions": arrays["out_regions"], "out_regions": arrays["regions"]}
    (sums,) = bind(input_grad_p, spec.linear(), operands, ("dx",))
    if spec.activation is None and not arrays.keys() & {"bias", "residual"}:
        return sums
    ones = (1,) * window.rank
    pointwise = Window(window.in_shape, ones, ones, ones, ((0, 0),) * window.rank)
    z = sums.astype(accumulator(sums.dtype))
    return epilogue(dataclasses.replace(spec, window=pointwise), arrays, z).astype(sums.dtype)
