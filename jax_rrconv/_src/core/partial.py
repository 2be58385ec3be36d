"""Partial convolution, whose inputs have holes.

With one mask for all channels it is a labelled call: valid pixels have the label 1, and holes and
outputs that see only holes have the pad label 0. Its factors come from a count of the valid inputs.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jax_rrconv._src.core.derivatives import convolve
from jax_rrconv._src.core.epilogue import epilogue, keep_pixels
from jax_rrconv._src.core.normalize import divisor_spec
from jax_rrconv._src.core.primitives import bind, forward_p
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, Op, Spec, accumulator

_LABELS_OF = {"x": "regions", "dx": "regions", "dy": "out_regions", "y": "out_regions"}


def with_zeros_in_holes(primitive: Primitive, op: Op, arrays: Arrays) -> list[jax.Array]:
    """The call without its labels, which XLA's own convolution can run."""

    def masked(role: str, array: jax.Array) -> jax.Array:
        return keep_pixels(arrays[_LABELS_OF[role]] != 0, array) if role in _LABELS_OF else array

    spec = dataclasses.replace(op.spec, pad_label=None)
    operands = {role: masked(role, array) for role, array in arrays.items() if role not in LABELS}
    results = bind(primitive, spec, operands, op.results, op.kept)
    shapes = op.result_shapes(arrays)
    return [jnp.broadcast_to(masked(r, a), shapes[r]) for r, a in zip(shapes, results, strict=True)]


def _by_group(spec: Spec, arrays: Arrays, factors: jax.Array) -> jax.Array:
    """An output without valid inputs is 0, as if it had the pad label, but for each group apart."""
    sums = convolve(spec.linear(), {"x": arrays["x"], "kernel": arrays["kernel"]})
    kept = factors > 0
    if "residual" in arrays:
        arrays = {**arrays, "residual": jnp.where(kept, arrays["residual"], 0)}
    y = epilogue(spec, arrays, sums.astype(factors.dtype) * factors)
    return jnp.where(kept, y, 0).astype(sums.dtype)


def partial_conv(spec: Spec, arrays: Arrays, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The result, and which outputs had a valid input. ``valid`` broadcasts against x."""
    x, window = arrays["x"], spec.window
    dtype, batch = accumulator(x.dtype), spec.batch_of("x", x)
    ones = jnp.ones((*(1 for _ in batch), *window.shape, 1, valid.shape[-2], 1), dtype)
    in_pixel = valid.sum(-1, dtype, keepdims=True)
    counts = convolve(divisor_spec(spec), {"x": in_pixel, "kernel": ones})
    counts = jnp.broadcast_to(counts, batch + counts.shape[len(batch) :])
    factors = jnp.where(counts > 0, window.taps * valid.shape[-1] / jnp.maximum(counts, 1), 0)
    kept = (counts > 0).any((-2, -1))
    if valid.shape[-2:] != (1, 1):
        arrays = {**arrays, "x": jnp.where(valid, x, 0)}
    if valid.shape[-2] > 1:
        return _by_group(spec, arrays, factors), kept
    labels = {"regions": valid.any((-2, -1)), "out_regions": kept}
    arrays = {**arrays, "given_factors": factors, **{r: jnp.int32(a) for r, a in labels.items()}}
    spec = dataclasses.replace(spec, pad_label=0, holes=True)
    return bind(forward_p, spec, arrays, ("y",))[0], kept
