"""Normalised convolution: the quotient of two region convolutions."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_rrconv._derivatives import convolve
from jax_rrconv._spec import (
    LABELS,
    Arrays,
    ForcedFamily,
    Spec,
    accumulator,
    epilogue,
    flatten_pixels,
)


def normalized_conv(spec: Spec, arrays: Arrays, normalize: str) -> jax.Array:
    labels = {role: arrays[role] for role in LABELS}
    # The sums can overflow a half type where their quotient does not.
    dtype = accumulator(arrays["x"].dtype)
    x, kernel = arrays["x"].astype(dtype), arrays["kernel"].astype(dtype)
    sums = convolve(spec.linear(), {"x": x, "kernel": kernel, **labels})

    window, shared = spec.window, (1,) * len(spec.batch_of("x", x))
    if normalize == "count":
        weights, scale = jnp.ones((*shared, *window.shape, 1, 1, 1), dtype), window.taps
    else:
        weights, scale = kernel.sum(-3, keepdims=True), 1
    ones = jnp.ones((*shared, *window.in_shape, weights.shape[-2], 1), dtype)
    # The divisor has other channel counts, which a forced family may not take.
    forced = isinstance(spec.implementation, ForcedFamily)
    divisor_spec = dataclasses.replace(spec, implementation="native") if forced else spec
    divisor = convolve(divisor_spec.linear(), {"x": ones, "kernel": weights, **labels})

    dividend, divisor = flatten_pixels(spec, sums), flatten_pixels(spec, divisor)
    empty = divisor == 0
    quotient = jnp.where(empty, 0, dividend * scale / jnp.where(empty, 1, divisor))
    return epilogue(spec, arrays, quotient.reshape(sums.shape)).astype(arrays["x"].dtype)
